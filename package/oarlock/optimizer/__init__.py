"""Optimizers, which update all their parameters in one fused pass."""

from oarlock._engine.declarations import Reduction, Slot, Transform
from oarlock.optimizer import functional as functional
from oarlock.optimizer import lr as lr
from oarlock.optimizer._adadelta import Adadelta
from oarlock.optimizer._adafactor import Adafactor
from oarlock.optimizer._adagrad import Adagrad
from oarlock.optimizer._adam import Adam
from oarlock.optimizer._adamax import Adamax
from oarlock.optimizer._adamw import AdamW
from oarlock.optimizer._asgd import ASGD
from oarlock.optimizer._base import Optimizer
from oarlock.optimizer._lamb import Lamb
from oarlock.optimizer._lbfgs import LBFGS
from oarlock.optimizer._lion import Lion
from oarlock.optimizer._momentum import Momentum
from oarlock.optimizer._muon import Muon
from oarlock.optimizer._nadam import NAdam
from oarlock.optimizer._prodigy import Prodigy
from oarlock.optimizer._radam import RAdam
from oarlock.optimizer._rmsprop import RMSProp
from oarlock.optimizer._rprop import Rprop
from oarlock.optimizer._schedule_free import ScheduleFreeAdamW
from oarlock.optimizer._sgd import SGD

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lamb",
    "Lion",
    "Momentum",
    "Muon",
    "NAdam",
    "Optimizer",
    "Prodigy",
    "RAdam",
    "RMSProp",
    "Reduction",
    "Rprop",
    "ScheduleFreeAdamW",
    "Slot",
    "Transform",
]
