"""Oarlock's optimizers in the form that other frameworks' tools expect."""

from oarlock.interop._torch import TorchOptimizer

__all__ = ["TorchOptimizer"]
