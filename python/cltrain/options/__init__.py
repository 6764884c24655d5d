"""A run's options: their types and limits, the presets, and sweep files. It loads no torch."""
