"""Paddle's optimizers on Oarlock's engine: use this module in place of ``paddle.optimizer``."""

import sys

from paddle.optimizer import Optimizer as Optimizer
from paddle.optimizer import lr as lr

from oarlock.paddle._adadelta import Adadelta
from oarlock.paddle._adagrad import Adagrad
from oarlock.paddle._adam import Adam
from oarlock.paddle._adamax import Adamax
from oarlock.paddle._adamw import AdamW
from oarlock.paddle._asgd import ASGD
from oarlock.paddle._lamb import Lamb
from oarlock.paddle._lbfgs import LBFGS
from oarlock.paddle._momentum import Momentum
from oarlock.paddle._nadam import NAdam
from oarlock.paddle._radam import RAdam
from oarlock.paddle._rmsprop import RMSProp
from oarlock.paddle._rprop import Rprop
from oarlock.paddle._sgd import SGD

sys.modules[f"{__name__}.lr"] = lr  # for `from oarlock.paddle.lr import ...`

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lamb",
    "Momentum",
    "NAdam",
    "RAdam",
    "RMSProp",
    "Rprop",
]
