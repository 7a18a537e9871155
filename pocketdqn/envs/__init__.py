"""Environments: Atari and Doom behind the Gymnasium API, wrappers and the vector environment."""
