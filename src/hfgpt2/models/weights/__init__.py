"""Read, fit and write a model's tensors, a few at a time."""
