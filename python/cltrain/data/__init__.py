"""Reading data, cutting it into tasks, and turning stored samples into model inputs."""
