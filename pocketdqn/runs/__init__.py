"""A run on disk: its directory, checkpoints, model file, metrics and code identity."""
