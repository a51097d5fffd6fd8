"""One thin module per command. Commands connect the jobs."""
