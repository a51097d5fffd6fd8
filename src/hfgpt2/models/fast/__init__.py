"""Our kernels, put on a stock model from outside."""
