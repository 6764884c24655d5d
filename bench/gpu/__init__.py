"""What `bench/gpu.sh` runs: `steps` holds the work, and `__main__` runs each within a limit."""
