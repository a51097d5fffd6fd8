"""What a run shows and records: progress, results and run.json."""
