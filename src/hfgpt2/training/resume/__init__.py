"""What a run stores, and how the same command finds it and goes on."""
