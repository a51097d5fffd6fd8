# Teach DistilGPT2 to describe a restaurant from a list of facts, in minutes, with no GPU.
#
#   hfgpt2 train --recipe instructions --train_file e2e.jsonl
#   hfgpt2 eval --model_name_or_path output/distilgpt2-e2e --validation_file e2e_test.jsonl \
#     --metric bleu --max_new_tokens 80
#
# The data is the E2E challenge's (tuetschek/e2e-dataset, CC BY-SA 4.0), as JSON Lines. A training
# row has a `prompt` (the column mr) and a `completion` (ref); a test row a `prompt` and `references`.
# Hardware: any laptop with 4 GB of memory free. It is sized for about five minutes on two cores.
# Result: a model that answers such a list with a sentence or two, and then stops.
task: sft
model_name_or_path: distilbert/distilgpt2
train_file: e2e.jsonl
do_train: true
per_device_train_batch_size: 8
max_steps: 200
learning_rate: 2.0e-4
warmup_steps: 10
output_dir: output/distilgpt2-e2e
