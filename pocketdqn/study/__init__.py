"""A grid of runs, trained on this machine or on a Ray cluster."""
