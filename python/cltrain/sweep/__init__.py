"""Carrying out a sweep: one run after another, in several processes, or on a cluster."""
