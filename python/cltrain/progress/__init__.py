"""What a run shows while it goes on: the terminal and the loggers."""
