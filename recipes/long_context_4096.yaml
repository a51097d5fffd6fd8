# Extend GPT-2 from 1,024 to 4,096 positions, on OpenWebText's text.
#
#   deepspeed run_clm.py --recipe long_context_4096
#
# Add --train_file FILE to use your own documents: the longer they are, the more there is to learn.
# Hardware: sized for one GPU of 16 GB or more. The 1,000 steps are 66 million tokens on each rank.
# Result: a stock checkpoint with 4,096 positions. This recipe has not been run to its end, on any
# hardware; docs/performance.md has the losses measured right after extending.
model_name_or_path: openai-community/gpt2
max_positions: 4096
block_size: 4096
dataset_name: openwebtext
streaming: true
deepspeed: zero2
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
max_steps: 1000
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_steps: 50
eval_steps: 250
max_eval_samples: 64
output_dir: output/gpt2-4096
