"""The raw memory through which Python and the kernels talk: a job, and a descriptor a parameter."""

import ctypes
import dataclasses
import functools
import itertools
from collections.abc import Iterable

from oarlock._dtypes import COMPUTE, DType
from oarlock._engine.declarations import SINGLE, Transform, is_single
from oarlock._engine.rule import Rule
from oarlock._kernels.passes.description import Task, TaskList
from oarlock._runtime.structs import WORD, struct


@struct
class Descriptor(Task):
    """What the kernels know of one parameter. The words that `Layout` places come after it."""

    #: The words that it takes in all.
    size: int
    #: Which of the executor's rules updates it.
    rule: int
    #: The address of its step count, and the number of the step under way.
    counter: int
    step: int
    #: The address of a word to set when a result is not finite. On the host that is `rejected`.
    report: int
    rejected: int
    #: Of its rounding noise.
    seed: int
    # If it is a shard: the elements that other ranks hold, and how many of those come before it.
    elsewhere: int
    first_element: int
    # A first slot with a history is `laps` arrays, `lap_bytes` apart, from `ring` on.
    ring: int
    laps: int
    lap_bytes: int
    # Its options.
    rate_factor: float
    gain: float
    l1: float
    l2: float
    low: float
    high: float
    clip_norm: float
    joint: int
    #: The share of the new weight in its moving average.
    ema_share: float
    # The norm of this step's gradient, and the factor that unscales and clips it.
    grad_norm: float
    scale: float
    # What a new gradient must be like to be used as the last was: its extent from its first
    # element, the address bits that must be zero, and on the host the addresses of two forms.
    grad_low: int
    grad_high: int
    grad_misalignment: int
    grad_form: int
    param_form: int
    # On the host: the addresses of each pass's kernel, of each pass's items, and of a `Gather`.
    kernels: int
    items: int
    gather: int


@struct
class Job(TaskList):
    """One step. Its tasks are the descriptors of the parameters that have a gradient."""

    rate: float
    unscale: float
    #: The norm of all the gradients that are clipped together.
    joint_norm: float
    #: The address of a count to raise if the step is skipped, or 0.
    skips: int
    #: The address of every parameter's descriptor, or of 0 where it has none.
    descriptors: int
    #: The address and length of `Extents.table`, for the memory that the step writes.
    extents: int
    extent_count: int
    # For the CPU's threads: their work queue, the function that runs some chunks, the entry of
    # the schedule that is under way, each task's end chunk, and the chunks to take at a time.
    queue: int
    run_chunks: int
    entry: int
    end_chunks: int
    grain: int


#: The word at which a descriptor's addresses start, and the positions of the first few.
ADDRESSES = ctypes.sizeof(Descriptor) // WORD
GRAD, PARAM, MASTER, FIRST_SLOT = range(4)
#: An element's constants are scale, low, high, l1, l2, the average's share and 1, and then
#: the rule's coefficients.
FRONT = 7


class Layout:
    """Where the addresses and numbers of one rule lie in a descriptor."""

    def __init__(self, rule: Rule) -> None:
        positions = itertools.count(FIRST_SLOT)
        array_stages = [stage for stage in rule.stages if not is_single(stage)]
        #: Positions among the addresses, by name.
        self.slots = _numbered((slot.name for slot in rule.slots), positions)
        self.scales = _numbered((slot.name for slot in rule.slots_per("element")), positions)
        self.ema = next(positions)
        self.results = _numbered((str(stage.name) for stage in array_stages), positions)
        transforms = (stage.name for stage in array_stages if isinstance(stage, Transform))
        self.inputs = _numbered(transforms, positions)
        #: That of the partial totals of the reductions along an axis.
        self.scratch = next(positions)
        self.address_count = self.scratch + 1

        words = itertools.count(ADDRESSES + self.address_count)
        #: The words of the float64 arguments of `coefficients`, by name.
        self.settings = _numbered(rule.settings, words)
        self.single_results = _numbered(rule.single_results, words)
        self.single_slots = _numbered((slot.name for slot in rule.slots_per(*SINGLE)), words)

        #: The words at which the constants start. Both widths are kept, so that a float32 kernel
        #: needs no float64 instruction.
        self.wide = next(words)
        constants = FRONT + rule.coefficient_count
        self.narrow = self.wide + constants
        self.size = self.narrow + (constants + 1) // 2


def _numbered(names: Iterable[str], numbers: Iterable[int]) -> dict[str, int]:
    return dict(zip(names, numbers, strict=False))


layout_of = functools.cache(Layout)


@dataclasses.dataclass(frozen=True)
class Variant:
    """All that the code of a parameter's kernels depends on. The rest is in its descriptor."""

    rule: Rule
    grad: DType
    param: DType
    #: The type of the low bits of the master weights, or float32 for whole ones, or None.
    master: DType | None
    #: The type of each slot of the rule: int8 for codes, and None where it is not stored.
    slots: tuple[DType | None, ...]
    #: The type of the result of each stage.
    results: tuple[DType, ...] = ()
    #: Whether any parameter of the optimizer is clipped by value or has an L1 or L2 penalty.
    penalized: bool = False
    #: Whether a moving average of the weights is kept.
    averaged: bool = False
    #: Whether the gradient, and the parameter, hold only the rows of a lazy update.
    listed_grad: bool = False
    listed_param: bool = False
    #: The positions of the stages along an axis that is cut, whose results Python writes.
    joined: tuple[int, ...] = ()

    @property
    def real(self) -> DType:
        """The type of the arithmetic."""
        return COMPUTE[self.param]
