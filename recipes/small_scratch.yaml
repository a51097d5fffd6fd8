# Pre-train a GPT-2 of a million parameters, with a tokenizer of its own, in minutes, with no GPU.
#
#   hfgpt2 train --recipe small_scratch --train_file input.txt
#
# input.txt is any text of a megabyte or more. To train for longer, give the same command with a
# larger --max_steps: the run goes back to before its decay.
# Hardware: any laptop.
# Result: validation loss 7.63 to 4.71, on 1,000 OpenWebText documents, on one AMD EPYC core (bf16).
# docs/guides/pre-train.md goes through that run.
model_type: gpt2
config_overrides: n_layer=4,n_embd=128,n_head=4,n_positions=128,attn_pdrop=0,resid_pdrop=0,embd_pdrop=0
train_tokenizer: 2048
train_file: input.txt
precision: auto
block_size: 128
per_device_train_batch_size: 16
max_steps: 400
optim: muon
optim_args: momentum=0.9
learning_rate: 8.0e-3
adam_beta2: 0.95
weight_decay: 0.1
lr_scheduler_type: warmup_stable_decay
lr_scheduler_kwargs: {num_decay_steps: 0.3, decay_type: linear}
warmup_steps: 20
max_eval_samples: 256
sample_tokens: 80
output_dir: output/small-scratch
