"""The Trainer subclass, its task, callbacks and checkpoints."""
