"""`hfgpt2 tune`: which trials of the learning rate to make, and making them."""
