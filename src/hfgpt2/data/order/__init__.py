"""Which ids make a block, and which blocks make a step."""
