# Pre-train the shape of Megatron's GPT-2 8.3B (72 layers, 3,072 wide) on two nodes.
#
#   hfgpt2 prepare --dataset_name openwebtext --output_dir openwebtext-tokens    # on each node
#   deepspeed --hostfile hostfile run_clm.py --recipe megatron_gpt2_two_nodes
#
# A step is 512 blocks on sixteen GPUs. No rank ever holds the whole model, and a checkpoint takes
# 100 GB. docs/scaling.md has the hostfile; `hfgpt2 plan --recipe megatron_gpt2_two_nodes --hardware
# 16xA100-40GB` estimates memory and time, and weighs a pipeline against stage 3.
# Hardware: two nodes of eight GPUs with 32 GB or more.
# Result: not measured; this recipe has not been run at its real size, on any hardware.
config_name: megatron-gpt2-8.3b
tokenizer_name: openai-community/gpt2
dataset_name: openwebtext-tokens
deepspeed: zero3
checkpointing: full
block_size: 1024
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
num_train_epochs: 1
learning_rate: 1.5e-4
adam_beta2: 0.95
lr_scheduler_type: cosine
warmup_steps: 1000
weight_decay: 0.01
eval_steps: 500
max_eval_samples: 512
output_dir: output/megatron-gpt2-8.3b
