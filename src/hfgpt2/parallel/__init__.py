"""Process set-up and what ranks agree on."""
