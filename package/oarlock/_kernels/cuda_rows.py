"""Summing the repeated rows of a sparse gradient on a GPU, in an order that never varies."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock._dtypes import COMPUTE, Array, DType
from oarlock._runtime import cuda_launch, devices
from oarlock._runtime.memory import load, store

cuda: Any = None  # `cuda_launch` fills it in

_THREADS = 2 if devices.simulated() else 256


@functools.cache
def sum_kernel(real: DType) -> Callable[..., None]:
    """Return the kernel that sums each run of sorted rows, in the order they were given."""
    kind = real.type

    def sum_rows(sums: int, size: int, width: int, values: int, order: int, bounds: int) -> None:
        index = np.int64(cuda.blockIdx.x) * _THREADS + cuda.threadIdx.x
        if index < size:
            run, column = index // width, index % width
            total = kind(0)
            for at in range(load(bounds, run, np.int64), load(bounds, run + 1, np.int64)):
                total += load(values, load(order, at, np.int64) * width + column, kind)
            store(sums, index, total)

    return sum_rows


def coalesce(rows: Array, values: Array) -> tuple[Array, Array]:
    """Return the distinct rows in order, and the sum of each one's values in the order given."""
    xp = devices.namespace(values)
    place = devices.place_of(values)
    real = COMPUTE[values.dtype]
    values = values.astype(real, order="C")
    order = xp.argsort(rows, kind="stable")
    unique, starts = xp.unique(rows[order], return_index=True) if len(rows) else (rows, rows)
    bounds = xp.concatenate([starts, xp.full(1, len(rows), np.int64)])
    sums = devices.empty((len(unique), *values.shape[1:]), real, place)
    if sums.size:
        sources = map(devices.address, (values, order, bounds))
        arguments = devices.address(sums), sums.size, sums.size // len(sums), *sources
        cuda_launch.launch(sum_kernel(real), -(-sums.size // _THREADS), (_THREADS,), *arguments)
    return unique, sums
