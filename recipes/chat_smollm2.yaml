# Teach SmolLM2-135M-Instruct, which chats already, to take orders in a coffee shop, with no GPU.
#
#   hfgpt2 train --recipe chat_smollm2 --train_file coffee.jsonl
#   hfgpt2 chat --model_name_or_path output/smollm2-coffee
#
# The data is that of the recipe `chat`, of which this one learns the first 480 dialogues.
# Hardware: any laptop with 5 GB of memory free. It is sized for about five minutes on two cores.
# Result: a model that answers as the shop's assistants do, in its own ChatML template.
task: sft
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
train_file: coffee.jsonl
max_train_samples: 480
max_eval_samples: 32
per_device_train_batch_size: 8
num_train_epochs: 1
learning_rate: 1.0e-4
warmup_steps: 5
output_dir: output/smollm2-coffee
