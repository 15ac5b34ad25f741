"""Compiled loops that know nothing of optimizers."""
