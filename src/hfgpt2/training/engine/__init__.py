"""One optimizer step: plain, under ZeRO or in a pipeline, and its replay as a CUDA graph."""
