"""Optional C kernels for x86 processors, compiled on first use. PyTorch code stands in for them."""
