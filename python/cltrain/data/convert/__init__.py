"""Turning arrays and image files into samples as a run stores them."""
