"""Attention, loss, dropout and matmul: tensors in, tensors out."""
