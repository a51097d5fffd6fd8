"""`--task sft`: answers to prompts, instructions and conversations."""
