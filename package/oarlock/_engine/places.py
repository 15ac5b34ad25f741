"""Choosing the executor for some parameters. The first one that is made imports Numba."""

from typing import TYPE_CHECKING

from oarlock._engine.record import Record
from oarlock._runtime import lazy, overlap

if TYPE_CHECKING:
    from oarlock._engine.executor import Converter, Executor


def executor_for(
    records: list[Record], extents: overlap.Extents, convert: "Converter"
) -> "Executor":
    """Return an executor for records that are all in one place."""
    place = records[0].signature.place
    if place == "cpu":
        kind = lazy.module("_engine.cpu").CpuExecutor
    elif records[0].options.offload:
        kind = lazy.module("_engine.offload").OffloadExecutor
    else:
        kind = lazy.module("_engine.cuda").CudaExecutor
    executor: Executor = kind(records, extents, convert, place)
    return executor
