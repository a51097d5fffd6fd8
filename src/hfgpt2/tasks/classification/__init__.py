"""`--task classification`: each row's label. `task.py` ties the other modules together."""
