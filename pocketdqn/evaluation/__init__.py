"""Evaluation of a trained policy."""
