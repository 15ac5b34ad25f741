"""Optimizers, which update all their parameters in one fused pass."""

from oarlock._backend.engine import Slot
from oarlock.optimizer import lr as lr
from oarlock.optimizer._adam import Adam
from oarlock.optimizer._adamax import Adamax
from oarlock.optimizer._adamw import AdamW
from oarlock.optimizer._base import Optimizer
from oarlock.optimizer._lamb import Lamb
from oarlock.optimizer._momentum import Momentum
from oarlock.optimizer._rmsprop import RMSProp
from oarlock.optimizer._sgd import SGD

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Adamax",
    "Lamb",
    "Momentum",
    "Optimizer",
    "RMSProp",
    "Slot",
]
