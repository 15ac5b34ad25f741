"""An optimizer's declarations in the form that the engine compiles."""

import collections
import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import NamedTuple, Protocol

from oarlock._engine.declarations import BROADCAST, SINGLE, Stage, is_single, names_of


class Fields(Protocol):
    """The ``state`` of an element, as a rule receives it: a named tuple of numbers."""

    def __getattr__(self, name: str) -> float: ...


#: What a rule returns: the new weight, and the new value of each slot per element.
Updated = tuple[float, tuple[float, ...]]


#: A slot that starts beyond this, as a running minimum does, may stay there.
HUGE = 1e38


class SlotForm(NamedTuple):
    """All about a slot that is the same for every parameter."""

    name: str
    per: str
    #: Whether it must stay finite, as all must but those that start otherwise.
    finite: bool
    constant: bool

    @property
    def is_returned(self) -> bool:
        """Whether the rule gives its new value."""
        return self.per == "element" and not self.constant


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """The scalar functions of an optimizer, frozen, and the names that join them."""

    #: (param, grad, state, coefficients) -> (param, state)
    update: Callable[..., Updated]
    #: (rate, step, *arguments) -> coefficients, in float64
    coefficients: Callable[..., tuple[float, ...]]
    #: Each is a setting, the result of a stage or a slot.
    arguments: tuple[str, ...]
    coefficient_count: int
    #: Empty if the coefficients are a plain tuple.
    coefficient_names: tuple[str, ...]
    #: Those per element, then the broadcast ones, then the single numbers.
    slots: tuple[SlotForm, ...]
    stages: tuple[Stage, ...]
    #: A function that only indexes ``state`` gets a plain tuple, which Numba lets it return in
    #: one branch and replace in another.
    names_state: bool

    def slots_per(self, *kinds: str) -> tuple[SlotForm, ...]:
        """Return the slots that have one value for any of these."""
        return tuple(slot for slot in self.slots if slot.per in kinds)

    @functools.cached_property
    def single_results(self) -> tuple[str, ...]:
        """The results of stages that are one number each."""
        return tuple(name for stage in self.stages if is_single(stage) for name in names_of(stage))

    @functools.cached_property
    def settings(self) -> tuple[str, ...]:
        """The arguments of `coefficients` that the optimizer's settings supply."""
        others = {*self.single_results, *(slot.name for slot in self.slots_per(*SINGLE))}
        return tuple(name for name in self.arguments if name not in others)


def fields_at(slots: tuple[SlotForm, ...], stages: tuple[Stage, ...]) -> tuple[str, ...]:
    """Return the names in ``state`` once some stages have run."""
    own = [slot.name for slot in slots if slot.per == "element" or slot.per in BROADCAST]
    results = [name for stage in stages if not is_single(stage) for name in names_of(stage)]
    return tuple(dict.fromkeys(own + results))


@functools.cache
def named_tuple(kind: str, fields: tuple[str, ...]) -> Callable[..., tuple[float, ...]]:
    """Return a named tuple whose own name stands for its fields, as Numba's symbols need."""
    digest = hashlib.sha256(repr(fields).encode()).hexdigest()[:8]
    return collections.namedtuple(f"{kind}_{digest}", fields, rename=True)


#: Make a `Rule`, or return the equal one that was made before, so that they share their kernels.
shared_rule = functools.cache(Rule)
