# Pre-train GPT-2 124M as openwebtext_scratch does, but with Muon, three times the learning rate and
# a flat schedule, which should reach its loss in fewer steps.
#
#   deepspeed --num_gpus 8 run_clm.py --recipe openwebtext_muon
#
# A step is 524,288 tokens on eight GPUs, so the run sees 5.2 billion. With another number of GPUs,
# scale gradient_accumulation_steps to keep that batch. To train for longer, give the same command
# with a larger --max_steps: the run goes back to before its decay.
# Hardware: eight GPUs of 16 GB or more.
# Result: not measured; this recipe has not been run at its real size, on any hardware. Its rate is
# the one that modded-nanogpt's records found for this size, and `hfgpt2 tune` can check it.
config_name: gpt2
config_overrides: attn_pdrop=0,resid_pdrop=0,embd_pdrop=0
tokenizer_name: openai-community/gpt2
dataset_name: openwebtext
deepspeed: zero1
block_size: 1024
per_device_train_batch_size: 16
gradient_accumulation_steps: 4
max_steps: 10000
optim: muon
learning_rate: 1.8e-3
adam_beta2: 0.95
weight_decay: 0.1
lr_scheduler_type: warmup_stable_decay
lr_scheduler_kwargs: {num_decay_steps: 0.3, decay_type: linear}
warmup_steps: 250
eval_steps: 500
max_eval_samples: 1024
output_dir: output/gpt2-openwebtext-muon
