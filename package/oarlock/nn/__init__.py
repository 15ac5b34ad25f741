"""Layers, losses and gradient clipping."""

from oarlock.nn import functional as functional
from oarlock.nn import initializer as initializer
from oarlock.nn._layer import Layer
from oarlock.nn._layers import Embedding, Linear, ReLU, Sequential
from oarlock.nn.clip import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue

__all__ = [
    "ClipGradByGlobalNorm",
    "ClipGradByNorm",
    "ClipGradByValue",
    "Embedding",
    "Layer",
    "Linear",
    "ReLU",
    "Sequential",
]
