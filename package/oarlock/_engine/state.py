"""The step count and the named arrays of one parameter."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from oarlock._dtypes import Array
from oarlock._engine.storage import Floats


@dataclasses.dataclass(eq=False)
class State:
    """There are no arrays until a step or a user needs them."""

    #: The one home of the step count: a float64 in host memory, which the kernels advance.
    counter: Array = dataclasses.field(default_factory=lambda: np.zeros(()))
    arrays: dict[str, Array] = dataclasses.field(default_factory=dict)
    #: The shape of the parameter that the arrays are for.
    shape: tuple[int, ...] | None = None
    #: Whether a user has had the arrays, which may then hold something before the first step.
    opened: bool = False

    @property
    def step(self) -> int:
        """How many steps have been taken."""
        return int(self.counter)

    def fit(self, wanted: Iterable[Floats], place: str, *, keep_others: bool = False) -> None:
        """Hold these arrays on ``place``, with the values of any that are there already."""
        old = self.arrays
        new = dict(old) if keep_others else {}
        for form in wanted:
            new |= form.fitted(old, place)
        if new.keys() != old.keys() or any(new[name] is not old[name] for name in new):
            self.arrays = new
