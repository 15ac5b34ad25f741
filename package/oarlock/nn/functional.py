"""Activations and losses, as functions."""

from oarlock.nn._activations import relu, sigmoid, softmax
from oarlock.nn._losses import cross_entropy, mse_loss

__all__ = ["cross_entropy", "mse_loss", "relu", "sigmoid", "softmax"]
