"""What a run learns. Each task owns its defaults, checks, examples, loss and metrics."""
