# Fine-tune GPT-2 124M on OpenWebText.
#
#   deepspeed run_clm.py --recipe openwebtext
#
# The text is streamed, so nothing large is downloaded first. `--streaming false` tokenizes all of
# it once instead (9 billion tokens, 17 GB). `--deepspeed baseline` gives the
# same run without the speed-ups.
# Hardware: sized for GPUs of 16 GB or more. The 2,000 steps are 131 million tokens on each rank.
# Result: not measured; this recipe has not been run to its end, on any hardware. nanoGPT reports a
# validation loss of 3.12 for the pretrained model, and about 2.85 after long training on this text.
model_name_or_path: openai-community/gpt2
dataset_name: openwebtext
streaming: true
deepspeed: zero2
block_size: 1024
per_device_train_batch_size: 8
gradient_accumulation_steps: 8
max_steps: 2000
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_steps: 100
weight_decay: 0.1
eval_steps: 250
max_eval_samples: 256
output_dir: output/gpt2-openwebtext
