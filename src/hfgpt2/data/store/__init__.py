"""Documents to ids, and the files and the cache that hold them."""
