# Pre-train the shape of Megatron's BERT 3.9B (48 layers, 2,560 wide) on two nodes.
#
#   hfgpt2 prepare --dataset_name openwebtext --tokenizer_name bert-base-uncased \
#     --output_dir openwebtext-bert-tokens    # on each node
#   deepspeed --hostfile hostfile run_clm.py --recipe megatron_bert_two_nodes
#
# A step is 1,024 blocks on sixteen GPUs, and a checkpoint takes 46 GB. docs/scaling.md has the
# hostfile. For your own text, such as Chinese with a document a line, replace the data set with
# `--train_file corpus.txt --line_by_line --tokenizer_name vocab.txt`.
# Hardware: two nodes of eight GPUs with 32 GB or more.
# Result: not measured; this recipe has not been run at its real size, on any hardware.
task: mlm
config_name: megatron-bert-3.9b
tokenizer_name: google-bert/bert-base-uncased
dataset_name: openwebtext-bert-tokens
deepspeed: zero3
checkpointing: full
block_size: 512
per_device_train_batch_size: 16
gradient_accumulation_steps: 4
num_train_epochs: 5
learning_rate: 1.0e-4
warmup_steps: 0.05
weight_decay: 0.01
eval_steps: 1000
max_eval_samples: 1024
output_dir: output/megatron-bert-3.9b
