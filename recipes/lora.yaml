# Fine-tune GPT-2 XL (1.5B) with LoRA, on one small card.
#
#   hfgpt2 train --recipe lora --train_file FILE
#   hfgpt2 export output/gpt2-xl-lora --output_dir gpt2-xl-merged
#
# Hardware: sized for one GPU of 6 GB or more, on which it has not been run. docs/performance.md
# has the peak memory of this shape, measured on a CPU with random weights.
# Result: a peft adapter of 39 MB. The recipe has not been run on the pretrained weights.
model_name_or_path: openai-community/gpt2-xl
lora_rank: 8
precision: auto
checkpointing: full
block_size: 1024
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
num_train_epochs: 1
learning_rate: 2.0e-4
warmup_steps: 20
output_dir: output/gpt2-xl-lora
