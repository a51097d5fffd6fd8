# Fine-tune ProtGPT2 on protein sequences, on cards of 16 GB.
#
#   deepspeed --num_gpus 8 run_clm.py --recipe protgpt2_16gb --train_file proteins.fasta
#
# A step is 128 blocks of 512 tokens, the length that the model was trained on. For other cards,
# add --auto_fit, or ask `hfgpt2 plan --recipe protgpt2_16gb --hardware 4xT4`.
# Hardware: eight cards of 16 GB, such as T4s, and 64 GB of host memory. V100s need the PyTorch
# that is built for CUDA 12.6, since the default one starts at the T4's generation.
# Result: not measured; this recipe has not been run at its real size, on any hardware.
model_name_or_path: nferruz/ProtGPT2
train_file: proteins.fasta
deepspeed: zero1
precision: auto
block_size: 512
per_device_train_batch_size: 8
gradient_accumulation_steps: 2
num_train_epochs: 1
learning_rate: 1.0e-6
output_dir: output/protgpt2
