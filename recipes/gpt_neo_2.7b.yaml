# Fine-tune GPT-Neo 2.7B for twelve hours, on four cards and little host memory.
#
#   deepspeed --num_gpus 4 run_clm.py --recipe gpt_neo_2.7b --train_file rows.map
#
# The data is rows of 2,048 tokens, or any text. The schedule stretches to the time budget, and the
# model is saved before that ends. Stage 3 keeps the optimizer on the cards, where offloading it
# would take more host memory than such a machine has. A checkpoint takes 32 GB of disk.
# Hardware: four V100s of 16 GB, and 32 GB of host memory. V100s need the PyTorch that is built
# for CUDA 12.6, since the default one starts at the T4's generation.
# Result: not measured; this recipe has not been run at its real size, on any hardware.
# `hfgpt2 plan --recipe gpt_neo_2.7b --hardware 4xV100-16GB` estimates its memory.
model_name_or_path: EleutherAI/gpt-neo-2.7B
train_file: rows.map
deepspeed: zero3
precision: auto
checkpointing: full
block_size: 2048
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
time_budget: 12h
learning_rate: 5.0e-6
warmup_steps: 10
max_eval_samples: 64
save_total_limit: 1
output_dir: output/gpt-neo-2.7b
