# The openwebtext recipe on the stock model: eager attention, the stock loss, fp32, no sharding.
#
#   deepspeed run_clm.py --recipe openwebtext_baseline
#
# The data, their order, the global batch and the schedule are the same, so the two loss curves can
# be laid over each other. The micro-batch is a quarter, since the stock path needs far more memory.
# Hardware: sized for GPUs of 16 GB or more.
# Result: not measured; this recipe has not been run to its end, on any hardware. `hfgpt2 compare`
# measures both set-ups in a short run.
model_name_or_path: openai-community/gpt2
dataset_name: openwebtext
streaming: true
deepspeed: baseline
block_size: 1024
per_device_train_batch_size: 2
gradient_accumulation_steps: 32
max_steps: 2000
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_steps: 100
weight_decay: 0.1
eval_steps: 250
max_eval_samples: 256
output_dir: output/gpt2-openwebtext-baseline
