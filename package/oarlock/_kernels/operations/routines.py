"""Recording operations, for the device that their operands are on."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from oarlock._dtypes import Array
from oarlock._kernels.operations.cpu import CpuRoutine
from oarlock._kernels.operations.cuda import CudaRoutine
from oarlock._kernels.operations.planning import Plan
from oarlock._kernels.operations.recorder import Form, Recorder
from oarlock._kernels.operations.views import View


class Routine(Protocol):
    """Calls that are ready to run. It keeps nothing of a run, so threads may share it."""

    def __call__(self, operands: Sequence[Array]) -> list[Array] | None:
        """Return new arrays with the results, or None if a kernel has refused an operand.

        The operands must have the classes, shapes, strides and types that it was recorded with.
        """


def record(
    operations: Callable[..., Sequence[View]], operands: Sequence[Array | Form], *, on_gpu: bool
) -> Routine:
    """Return the routine of a function from views of the operands to those of the results."""
    recorder = Recorder(on_gpu=on_gpu)
    plan = Plan(recorder, operations(*map(recorder.operand, operands)))
    numbers = [at for at, operand in enumerate(operands) if isinstance(operand, np.generic)]
    return CudaRoutine(plan) if on_gpu else CpuRoutine(plan, numbers).run
