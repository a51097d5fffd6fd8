# Teach DistilGPT2 to take orders in a coffee shop, in minutes, with no GPU.
#
#   hfgpt2 train --recipe chat --train_file coffee.jsonl
#   hfgpt2 chat --model_name_or_path output/distilgpt2-coffee
#
# The data is Taskmaster-4's coffee dialogues (google-research-datasets/Taskmaster, CC BY 4.0), as
# JSON Lines. Each row has `messages`, a list of `role` (user or assistant) and `content`.
# Hardware: any laptop with 4 GB of memory free. It is sized for about five minutes on two cores.
# Result: a model with a chat template, which answers a customer and then stops.
task: sft
model_name_or_path: distilbert/distilgpt2
train_file: coffee.jsonl
per_device_train_batch_size: 8
max_steps: 150
learning_rate: 2.0e-4
warmup_steps: 10
output_dir: output/distilgpt2-coffee
