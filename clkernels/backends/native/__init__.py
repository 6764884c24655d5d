"""Calls into the compiled modules `_cpu` and `_cuda`."""
