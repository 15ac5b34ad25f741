"""Running an operation, and walking back through the operations that have run."""

from oarlock.autograd._mode import no_grad as no_grad
from oarlock.autograd._walk import backward as backward
