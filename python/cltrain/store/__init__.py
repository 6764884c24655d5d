"""What a run leaves in its folder: checkpoints and `results.json`."""
