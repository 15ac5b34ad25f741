"""PyTorch interoperability: Oarlock's optimizers in the form that PyTorch's tools expect."""

from oarlock.interop._torch import TorchOptimizer

__all__ = ["TorchOptimizer"]
