"""Finding out, quickly, which of a step's gradients on a GPU need no more than a new address."""

import operator
from collections.abc import Hashable

import numpy as np

from oarlock._dtypes import Array
from oarlock._engine.binding import accept
from oarlock._engine.record import picked
from oarlock._engine.scalars import job_at
from oarlock._runtime.compiler import kernel
from oarlock._runtime.exchange import DeviceWindow
from oarlock._runtime.memory import load, store
from oarlock._runtime.objects import index_at

#: All of an array but its address, read in one native call.
_form_of = operator.attrgetter("shape", "strides", "dtype", "data.device_id")
_address_of = operator.attrgetter("data.ptr")


class GradientWatch:
    """Remembers the form in which each parameter's gradient was last used in place."""

    def __init__(self, array_type: type) -> None:
        self._types = array_type, DeviceWindow
        self._trusted: list[Hashable] = []
        #: The last step's gradients, if all were trusted windows. Those own nothing, and keep
        #: their forms.
        self._windows: list[object] = []
        self._chosen: list[int] | None = None

    def addresses(self, chosen: list[int] | None, gradients: list[object]) -> Array:
        """Return the address of each gradient, or 0 if it is not trusted."""
        same = self._windows and chosen == self._chosen and len(gradients) == len(self._windows)
        if same and all(map(operator.is_, gradients, self._windows)):
            latest: Array = gradients[0].addresses  # type: ignore[attr-defined]
            return latest.copy() if chosen is None else latest[chosen]
        types = self._types
        trusted = picked(self._trusted, chosen)
        kinds = set(map(type, gradients))
        self._windows = []
        if kinds.issubset(types) and all(map(operator.eq, map(_form_of, gradients), trusted)):
            if kinds == {DeviceWindow}:
                self._windows = gradients.copy()
                self._chosen = chosen
            return np.fromiter(map(_address_of, gradients), np.int64, len(gradients))
        found = [
            _address_of(each) if type(each) in types and _form_of(each) == old else 0
            for each, old in zip(gradients, trusted, strict=True)
        ]
        return np.array(found, np.int64)

    def trust(self, index: int, gradient: Array | None) -> None:
        """Let later gradients of this one's form through; None lets none through."""
        self._trusted += [None] * (index + 1 - len(self._trusted))
        self._trusted[index] = None if gradient is None else _form_of(gradient)
        self._windows = []


@kernel(_nrt=False)
def accept_all(job_address: int, chosen: int, gradients: int) -> bool:
    """Make a task of each parameter, given `GradientWatch.addresses`, and say if all could be."""
    job = job_at(job_address, 0)
    complete = True
    for position in range(job.count):
        address = load(job.descriptors, index_at(chosen, position), np.int64)
        gradient = load(gradients, position, np.int64)
        if not (address and gradient and accept(job, position, address, gradient)):
            store(job.tasks, position, np.int64(0))
            complete = False
    return complete
