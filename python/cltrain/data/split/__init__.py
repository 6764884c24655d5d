"""Choosing the classes of each task, and the samples that it trains on and is scored on."""
