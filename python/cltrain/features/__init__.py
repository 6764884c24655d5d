"""Passes without gradients, and the store of frozen features that runs share."""
