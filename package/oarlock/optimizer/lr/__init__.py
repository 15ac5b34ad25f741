"""Learning-rate schedulers: pass one to an optimizer as its ``learning_rate``."""

from oarlock.optimizer.lr._base import LRScheduler
from oarlock.optimizer.lr._custom import LambdaDecay, MultiplicativeDecay
from oarlock.optimizer.lr._cycles import (
    CosineAnnealingDecay,
    CosineAnnealingWarmRestarts,
    CyclicLR,
    OneCycleLR,
)
from oarlock.optimizer.lr._plateau import ReduceOnPlateau
from oarlock.optimizer.lr._smooth import (
    ExponentialDecay,
    InverseTimeDecay,
    NaturalExpDecay,
    PolynomialDecay,
)
from oarlock.optimizer.lr._stepwise import MultiStepDecay, PiecewiseDecay, StepDecay
from oarlock.optimizer.lr._warmup import LinearLR, LinearWarmup, NoamDecay

__all__ = [
    "CosineAnnealingDecay",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialDecay",
    "InverseTimeDecay",
    "LRScheduler",
    "LambdaDecay",
    "LinearLR",
    "LinearWarmup",
    "MultiStepDecay",
    "MultiplicativeDecay",
    "NaturalExpDecay",
    "NoamDecay",
    "OneCycleLR",
    "PiecewiseDecay",
    "PolynomialDecay",
    "ReduceOnPlateau",
    "StepDecay",
]
