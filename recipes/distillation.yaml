# Mend a GPT-2 that has lost most of its layers, with the whole model as its teacher.
#
#   hfgpt2 shrink distilgpt2 --num_layers 2 --output_dir output/distilgpt2-2-layers
#   hfgpt2 train --recipe distillation --train_file openwebtext.jsonl
#
# The data is any English text; the result below is on 1,000 documents of OpenWebText.
# Hardware: any laptop with 4 GB of memory free. It is sized for about two minutes on two cores. A
# student that is of use takes many thousands of steps.
# Result: held-out perplexity goes from 428.9 to 161.3, in 2.1 GiB (bf16, AMD EPYC). The same 40
# steps without the line for the teacher reach 171.9, in 1.8 GiB. That is one seed, on 48 blocks.
model_name_or_path: output/distilgpt2-2-layers
teacher_name_or_path: distilbert/distilgpt2
train_file: openwebtext.jsonl
precision: auto
block_size: 128
per_device_train_batch_size: 4
max_steps: 40
learning_rate: 3.0e-4
warmup_steps: 4
max_eval_samples: 48
output_dir: output/distilgpt2-student
