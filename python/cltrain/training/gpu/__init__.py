"""What only a run on a GPU does: checking its kernels, and capturing its steps as graphs."""
