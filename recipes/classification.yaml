# Fine-tune BERT base to classify texts.
#
#   hfgpt2 train --recipe classification --train_file train.tsv --validation_file dev.tsv
#
# The files have the columns label and text (or text_a, and text_b for pairs). For GPT-2, add
# `--model_name_or_path gpt2 --learning_rate 1e-4`. A few thousand rows may repay more epochs.
# Hardware: a CPU with 8 GB of memory, or one GPU.
# Result: measured on a CPU, with `--max_train_samples 8000` on SST-2: about 90% validation
# accuracy, or 86% with GPT-2. docs/performance.md has the figures.
task: classification
model_name_or_path: google-bert/bert-base-uncased
block_size: 128
per_device_train_batch_size: 32
num_train_epochs: 1
learning_rate: 5.0e-5
warmup_steps: 0.1
weight_decay: 0.01
precision: auto
output_dir: output/classifier
