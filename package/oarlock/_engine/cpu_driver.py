"""Executing a schedule on the CPU in one native call, which Ctrl-C therefore cannot split."""

import functools
from collections.abc import Callable, Iterable

import numpy as np

from oarlock._engine import scalars
from oarlock._engine.binding import accept
from oarlock._engine.descriptor import ADDRESSES, GRAD, PARAM, Descriptor, Job
from oarlock._engine.rule import Rule
from oarlock._engine.scalars import descriptor_at, entry_at, job_at, member
from oarlock._engine.schedule import (
    ALL_REDUCE,
    ALL_REDUCE_AXES,
    EACH,
    ENTRY_BYTES,
    FOLD,
    GUARD,
    MAP,
    REDUCE,
    TOTAL,
    USES_COEFFICIENTS,
    Schedule,
    ScheduleEntry,
)
from oarlock._kernels.passes.blocks import between_blocks
from oarlock._kernels.passes.cpu import ALONE, CHUNK, PARALLEL, alone
from oarlock._kernels.passes.tiles import quotient
from oarlock._kernels.search import count_up_to
from oarlock._runtime.compiler import Native, blaming, kernel, native, scalar
from oarlock._runtime.memory import call, load, store
from oarlock._runtime.objects import data_of, has_form, index_at, is_writable, item
from oarlock._runtime.structs import WORD
from oarlock._runtime.workers import RUN

#: How a call of `step` ended.
DONE, UNBOUND, REJECTED = range(3)


@scalar
def _chunking(descriptor: Descriptor, entry: ScheduleEntry) -> tuple[int, int, int]:
    """Return the elements or items that a pass visits, how many make a chunk, and the chunks."""
    if entry.operation != EACH:
        return descriptor.length, CHUNK, quotient(descriptor.length + CHUNK - 1, CHUNK)
    items = load(descriptor.items, entry.number, np.int64)
    size = max(1, quotient(items * CHUNK, max(1, descriptor.length)))
    return items, size, quotient(items + size - 1, size)


def _run_chunks(job_address: int, number: int) -> None:
    """Run a few neighbouring chunks of the pass under way."""
    job = job_at(job_address, 0)
    entry = entry_at(job.entry, 0)
    chunk = number * job.grain
    end = min(chunk + job.grain, load(job.end_chunks, job.count - 1, np.int64))
    position = count_up_to(job.end_chunks, job.count, 1, chunk)
    while chunk < end:
        address = load(job.tasks, position, np.int64)
        descriptor = descriptor_at(address, 0)
        if descriptor.end_chunk <= chunk:
            position += 1
            continue
        length, size, _ = _chunking(descriptor, entry)
        start = (chunk - descriptor.first_chunk) * size
        stop = min(start + size, length)
        if descriptor.span and entry.operation == MAP:
            start, stop = between_blocks(descriptor, start), between_blocks(descriptor, stop)
        function = load(descriptor.kernels, entry.number, np.int64)
        partials = job.partials + chunk * entry.count * WORD
        if descriptor.gather:
            gather = load(descriptor.gather, 0, np.int64)
            call(gather, (address, function, entry.number, start, stop, partials))
        else:
            grad = load(address, ADDRESSES + GRAD, np.int64)
            param = load(address, ADDRESSES + PARAM, np.int64)
            call(function, (address, grad, param, start, stop, partials))
        chunk += 1


def _run_pass(job_address: int, entry_address: int) -> None:
    """Number the chunks of a pass, and share them out among the threads."""
    job, entry = job_at(job_address, 0), entry_at(entry_address, 0)
    chunks = elements = 0
    for position in range(job.count):
        descriptor = descriptor_at(load(job.tasks, position, np.int64), 0)
        descriptor.first_chunk = chunks
        if member(job, entry, position) and load(descriptor.kernels, entry.number, np.int64):
            _, _, own = _chunking(descriptor, entry)
            chunks += own
            elements += descriptor.length
        descriptor.end_chunk = chunks
        store(job.end_chunks, position, np.int64(chunks))
    job.entry = entry_address
    if job.queue and elements >= PARALLEL:
        job.grain = max(1, CHUNK * chunks // elements)
        count = (chunks + job.grain - 1) // job.grain
        # Measuring backwards leaves in the cache what the update reads first.
        signed = -count if entry.operation == REDUCE else count
        call(load(job.queue, RUN, np.int64), (job.queue, job.run_chunks, job_address, signed))
    elif chunks:
        job.grain = chunks
        call(job.run_chunks, (job_address, 0))


_fold_one = scalars.folder(alone)
_total_alone = scalars.totaller(alone)
_guard_alone = scalars.guard_of(alone)


def _fold(job_address: int, entry_address: int) -> None:
    job, entry = job_at(job_address, 0), entry_at(entry_address, 0)
    for position in range(job.count):
        address = member(job, entry, position)
        if address:
            _fold_one(address, job, entry, ALONE)


def _total(job_address: int, entry_address: int) -> None:
    _total_alone(job_at(job_address, 0), entry_at(entry_address, 0), ALONE)


def _guard(job_address: int, entry_address: int) -> None:
    _guard_alone(job_at(job_address, 0), ALONE)


@functools.cache
def _coefficients(rule: Rule) -> Native:
    write_constants = scalars.coefficients_of(rule)

    def for_each(job_address: int, entry_address: int) -> None:
        job, entry = job_at(job_address, 0), entry_at(entry_address, 0)
        previous = 0
        for position in range(job.count):
            address = member(job, entry, position)
            if address:
                write_constants(address, job, entry, previous)
                previous = address

    with blaming("the optimizer's coefficients"):
        return native(for_each)


_compiled: Callable[[Callable[..., None]], Native] = functools.cache(native)


def install(schedule: Schedule, entries: Iterable[ScheduleEntry]) -> None:
    """Give some entries of a schedule the C functions that execute them."""
    for entry in entries:
        if entry.operation in USES_COEFFICIENTS:
            entry.function = _coefficients(schedule.rules[entry.rule]).address
        elif entry.operation not in (ALL_REDUCE, ALL_REDUCE_AXES):
            function = {FOLD: _fold, TOTAL: _total, GUARD: _guard}.get(entry.operation, _run_pass)
            entry.function = _compiled(function).address


def chunk_runner() -> int:
    """Return the address for `Job.run_chunks`."""
    return _compiled(_run_chunks).address


@scalar
def _accept_all(job: Job, chosen: int, arrays: int, gradients: int) -> bool:
    """Make a task of each parameter that is unchanged, and whose gradient is like its last."""
    complete = True
    for position in range(job.count):
        address = load(job.descriptors, index_at(chosen, position), np.int64)
        array, gradient = item(arrays, position), item(gradients, position)
        accepted = (
            address != 0
            and has_form(gradient, descriptor_at(address, 0).grad_form)
            and has_form(array, descriptor_at(address, 0).param_form)
            and data_of(array) == load(address, ADDRESSES + PARAM, np.int64)
            and is_writable(array)
            and accept(job, position, address, data_of(gradient))
        )
        if not accepted:
            store(job.tasks, position, np.int64(0))
            complete = False
    return complete


@kernel(_nrt=False)
def step(job_address: int, first: int, end: int, chosen: int, arrays: int, gradients: int) -> int:
    """Execute the entries from one address to another.

    Given the ids of three lists, make the tasks from them first, and execute nothing unless all
    could be made. ``chosen`` is 0 for all parameters, and ``gradients`` is 0 for no lists.
    """
    job = job_at(job_address, 0)
    if gradients and not _accept_all(job, chosen, arrays, gradients):
        return UNBOUND
    for entry_address in range(first, end, ENTRY_BYTES):
        if not job.skipped:
            call(entry_at(entry_address, 0).function, (job_address, entry_address))
    for position in range(job.count):
        if descriptor_at(load(job.tasks, position, np.int64), 0).rejected:
            return REJECTED
    return DONE


@scalar
def _accept(job_address: int, position: int, address: int, gradient: int) -> bool:
    # Called from here, as from `_accept_all`, it has the same options and is compiled only once.
    return accept(job_at(job_address, 0), position, address, gradient)


@kernel(_nrt=False)
def accept_one(job_address: int, position: int, address: int, gradient: int) -> bool:
    """Call `accept` from Python."""
    return _accept(job_address, position, address, gradient)


@kernel(_nrt=False)
def write_to_each(job_address: int, indices: int, count: int, word: int, value: float) -> None:
    """Write a word of each bound descriptor, given the id of a list of their indices."""
    descriptors = job_at(job_address, 0).descriptors
    for position in range(count):
        address = load(descriptors, index_at(indices, position), np.int64)
        if address:
            store(address, word, value)
