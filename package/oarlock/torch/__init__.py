"""PyTorch's optimizers on Oarlock's engine: use this module in place of ``torch.optim``."""

from torch.optim import Optimizer as Optimizer
from torch.optim import lr_scheduler as lr_scheduler
from torch.optim import swa_utils as swa_utils

from oarlock.torch._adam import Adam, AdamW
from oarlock.torch._backward import step_in_backward
from oarlock.torch._lamb import Lamb
from oarlock.torch._lbfgs import LBFGS
from oarlock.torch._muon import Muon

__all__ = ["LBFGS", "Adam", "AdamW", "Lamb", "Muon", "step_in_backward"]
