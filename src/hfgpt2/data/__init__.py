"""Sources to documents to tokens to blocks."""
