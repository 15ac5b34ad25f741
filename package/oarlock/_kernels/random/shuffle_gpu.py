"""The launch of `shuffle`'s network on a GPU."""

from typing import Any

import numpy as np

from oarlock._dtypes import Array, int64
from oarlock._kernels.random import shuffle
from oarlock._runtime import cuda_launch, devices

cuda: Any = None  # `cuda_launch` fills it in

_THREADS, _POSITIONS = 256, 8  # threads in a block, and positions for each


def fill(
    address: int, n: int, column_bits: int, rows: int, key1: int, key2: int, key3: int, key4: int
) -> None:
    """Write a network's permutation; a launch passes only scalars."""
    network = n, column_bits, rows, key1, key2, key3, key4
    thread = np.int64(cuda.blockIdx.x) * cuda.blockDim.x + cuda.threadIdx.x
    threads = np.int64(cuda.gridDim.x) * cuda.blockDim.x
    shuffle.fill_as_thread(address, thread, threads, network)


def permutation(stream: bytes, n: int, place: str) -> Array:
    """Return the whole order of a stream, made on ``place``."""
    network = shuffle.network(stream, n)
    out: Array = devices.empty(n, int64, place)
    blocks, threads = -(-n // (_THREADS * _POSITIONS)), _THREADS
    if devices.simulated():  # each of its threads is a Python thread
        blocks, threads = 2, 4
    with devices.using(place):
        cuda_launch.launch(fill, blocks, (threads,), devices.address(out), *network)
    return out
