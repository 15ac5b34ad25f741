"""The CPU's loops over one chunk of one row, compiled for each variant as C functions."""

import functools
import math
from typing import Any

import numpy as np

from oarlock._engine import element, streams
from oarlock._engine.description import Rule, Variant
from oarlock._engine.element import Pass, addresses, row_at
from oarlock._engine.table import APPLY, JOB, MAP, NORM, PASSES, REDUCE, UPDATE
from oarlock._runtime import memory
from oarlock._runtime.compiler import blaming, native
from oarlock._runtime.memory import load, store

job_at = memory.records(JOB)


def _writing(work: Pass, writes: streams.Kinds) -> Any:
    read, write = streams.reader(work.reads, work.real), streams.writer(writes)
    constants_of, apply, on_spoiled = work.constants, work.element, work.on_spoiled

    def update_chunk(row: int, param: int, grad: int, start: int, stop: int, norms: int) -> None:
        if row_at(row, 0).held:
            return
        where, constants, spoiled = addresses(row, param, grad), constants_of(row), False
        for index in range(start, stop):
            results = apply(read(where, index), constants, index)
            write(where, index, results)
            spoiled |= results[0]
        if spoiled:
            on_spoiled(row_at(row, 0))

    return update_chunk


def _measuring(work: Pass) -> Any:
    constants_of, measure = work.constants, element.measurer(work)

    def measure_chunk(row: int, param: int, grad: int, start: int, stop: int, norms: int) -> None:
        first, second = measure(addresses(row, param, grad), constants_of(row), start, stop)
        store(norms, 0, math.hypot(load(norms, 0, np.float64), first))
        store(norms, 1, math.hypot(load(norms, 1, np.float64), second))

    return measure_chunk


@functools.cache
def chunk_kernel(work: Pass) -> Any:
    """Compile a pass. ``param`` and ``grad`` are where element 0 is, or would be."""
    return native(_measuring(work) if work.writes is None else _writing(work, work.writes))


@functools.cache
def settle_kernel(rule: Rule) -> Any:
    """Compile the function that works out a row's constants."""
    settle = element.settler(rule)

    def settle_row(row: int, job: int) -> None:
        settle(row, job_at(job, 0).rate)

    with blaming("the optimizer's coefficients"):
        return native(settle_row)


@functools.cache
def kernels(variant: Variant, guarded: bool) -> tuple[int, ...]:
    """Return the address of the kernel for each pass, or 0 where the row takes no part."""
    passes = {NORM: element.norm_pass(variant.grad)} if guarded else {}
    if variant.rule.direction is None:
        passes[UPDATE] = element.update_pass(variant)
    else:
        probe, update = (REDUCE, UPDATE) if variant.rule.reduces else (MAP, APPLY)
        passes |= {probe: element.direction_pass(variant), update: element.update_pass(variant)}
    with blaming("the optimizer's rule"):
        return tuple(chunk_kernel(passes[at]).address if at in passes else 0 for at in PASSES)
