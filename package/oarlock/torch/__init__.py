"""PyTorch's optimizers on Oarlock's engine: use this module in place of ``torch.optim``."""

from torch.optim import Optimizer as Optimizer
from torch.optim import lr_scheduler as lr_scheduler
from torch.optim import swa_utils as swa_utils

from oarlock.torch._adadelta import Adadelta
from oarlock.torch._adafactor import Adafactor
from oarlock.torch._adagrad import Adagrad
from oarlock.torch._adam import Adam, AdamW
from oarlock.torch._adamax import Adamax
from oarlock.torch._asgd import ASGD
from oarlock.torch._backward import step_in_backward
from oarlock.torch._lamb import Lamb
from oarlock.torch._lbfgs import LBFGS
from oarlock.torch._lion import Lion
from oarlock.torch._muon import Muon
from oarlock.torch._nadam import NAdam
from oarlock.torch._prodigy import Prodigy
from oarlock.torch._radam import RAdam
from oarlock.torch._rmsprop import RMSprop
from oarlock.torch._rprop import Rprop
from oarlock.torch._schedule_free import ScheduleFreeAdamW
from oarlock.torch._sgd import SGD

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
    "Muon",
    "NAdam",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rprop",
    "ScheduleFreeAdamW",
    "step_in_backward",
]
