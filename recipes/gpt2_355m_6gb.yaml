# Fine-tune all of GPT-2 355M, at 1,024 tokens, on one card of 6 GB.
#
#   hfgpt2 train --recipe gpt2_355m_6gb --train_file book.txt
#
# AdamW's state alone would take 2.6 GiB; Adafactor's takes a few MiB. It needs whole tensors, so
# there is no ZeRO, and nothing is offloaded.
# Hardware: one card of 6 GB, such as an RTX 2060, and 8 GB of host memory.
# Result: not measured; this recipe has not been run on a GPU. `hfgpt2 plan --recipe
# gpt2_355m_6gb --hardware RTX2060-6GB` estimates its memory.
model_name_or_path: openai-community/gpt2-medium
train_file: book.txt
optim: adafactor
precision: auto
checkpointing: full
block_size: 1024
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
num_train_epochs: 1
learning_rate: 5.0e-5
output_dir: output/gpt2-355m
