"""What a run leaves and shows: checkpoints, `results.json`, progress and logs."""
