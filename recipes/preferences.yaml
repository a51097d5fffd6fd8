# Try preference tuning on DistilGPT2, in minutes, with no GPU.
#
#   hfgpt2 train --recipe preferences --train_file qa_feedback.jsonl
#
# The data is 488 pairs of long answers from QA-Feedback (allenai/FineGrainedRLHF, Apache-2.0), with
# the preferences of Wu et al.'s raters, as JSON Lines of `prompt`, `chosen` and `rejected`. For a
# model that is of use, start from one that has had instruction tuning.
# Hardware: any laptop with 4 GB of memory free. It took under four minutes and 2.5 GiB on one
# AMD EPYC core (bf16).
# Result: on 49 held-out pairs the loss stays at 0.693, and 49% are ranked rightly, which is chance.
# The run sees only 200 pairs, so for a model that ranks better, give it many more.
# At ten times the rate, both rewards fall below -1.5 and the loss rises to 0.794.
task: dpo
model_name_or_path: distilbert/distilgpt2
train_file: qa_feedback.jsonl
validation_split_percentage: 10
precision: auto
per_device_train_batch_size: 4
max_steps: 50
learning_rate: 1.0e-5
warmup_steps: 5
output_dir: output/distilgpt2-preferences
