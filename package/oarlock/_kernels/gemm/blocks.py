"""Cutting a product into blocks for threads."""

import math
from collections.abc import Callable

#: Fewer multiplications than this are not worth waking a thread.
_TASK_PRODUCTS = 1 << 21


def task_count(rows: int, columns: int, inner: int, lanes: int, threads: Callable[[], int]) -> int:
    """Return how many threads a product is worth, asking how many there are only if need be."""
    tasks = max(rows, lanes) * max(columns, lanes) * inner // _TASK_PRODUCTS
    return min(tasks, threads()) if tasks > 1 else 1


def block_shape(
    shape: tuple[int, int], most: tuple[int, int], unit: tuple[int, int], tasks: int
) -> tuple[int, int]:
    """Return the shape of even blocks of whole units, which share out among some tasks."""
    rows, columns = shape
    down, across = -(-rows // most[0]), -(-columns // most[1])
    while down * across % tasks > 0 and down * across < 4 * tasks:
        if rows * across > columns * down:
            down += 1
        else:
            across += 1
    height = math.ceil(rows / (down * unit[0])) * unit[0]
    return height, math.ceil(columns / (across * unit[1])) * unit[1]
