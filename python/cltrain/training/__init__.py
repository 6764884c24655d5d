"""What runs a method: the loops over tasks and steps, the optimizers, and CUDA graphs."""
