"""Blocks and chunks of their real size, on hundreds of ragged tensors at every misalignment.

The simulator is too slow for that, so there the threads' code runs under njit, thread by thread.
"""

import functools

import numpy as np
import pytest

import oarlock as ol
from oarlock._kernels import cpu_rows, cuda_rows
from oarlock._kernels.passes import cuda, cuda_threads
from oarlock._kernels.passes.combining import combined, finished
from oarlock._kernels.passes.cuda_threads import chunk_of
from oarlock._kernels.passes.description import Map
from oarlock._kernels.passes.tiles import task_at, task_list_at
from oarlock._runtime import cuda_launch, devices
from oarlock._runtime.compiler import kernel
from oarlock._runtime.memory import load, store
from tests.gpu.pairs import Pair, assert_near, assert_same_state, fetch, put
from tests.optimizer.common import assert_identical, normal, train

THREADS, _, CHUNK = cuda.CARD


@functools.cache
def compiled_pass(work):
    if isinstance(work, Map):
        write = cuda_threads.mapping(work, cuda.CARD)

        def update(blocks, task_list, listing, count):
            for block in range(blocks):
                task, chunk = chunk_of(task_list, listing, count, block)
                for thread in range(THREADS):
                    write(task, chunk, thread)

        return kernel(update)
    share, by, results = cuda_threads.reducing(work, cuda.CARD), work.by, work.count

    def measure(blocks, task_list, listing, count):
        partials = task_list_at(task_list, 0).partials
        for block in range(blocks):
            task, chunk = chunk_of(task_list, listing, count, block)
            first = (task_at(task, 0).first_chunk + chunk) * results
            for thread in range(THREADS):
                totals, shrink = share((task, chunk, thread))
                for number in range(results):
                    earlier = load(partials, first + number, np.float64) if thread else 0.0
                    partial = finished(by, totals[number], shrink)
                    store(partials, first + number, combined(by, earlier, partial))

    return kernel(measure)


@pytest.fixture(autouse=True)
def _real_sizes(monkeypatch):
    if devices.simulated():
        launch = cuda_launch.launch

        def either(kernel, blocks, threads, *arguments):
            if hasattr(kernel, "nopython_signatures"):
                return kernel(blocks, *arguments)
            return launch(kernel, blocks, threads, *arguments)

        monkeypatch.setattr(cuda, "GEOMETRY", cuda.GEOMETRY._replace(chunk=CHUNK))
        monkeypatch.setattr(cuda, "kernel_of", compiled_pass)
        monkeypatch.setattr(cuda_launch, "launch", either)


def ragged(count):
    """Return slices of one buffer with gaps between them, and its length."""
    random = np.random.default_rng(0)
    edges = [base + near for base in (8, THREADS * 8, CHUNK, 3 * CHUNK) for near in range(-2, 3)]
    lengths = [*edges, *edges, 0, 1, *np.geomspace(1, 2 * CHUNK, count - 42).astype(int)]
    slices, start = [], 0
    for number, length in enumerate(lengths):
        # The second set of edges is misaligned; of the rest, half are.
        aligned = number < 20 or (number >= 40 and number % 2)
        start = (start // 8 + 1) * 8 + (0 if aligned else int(random.integers(1, 8)))
        slices.append(slice(start, start + length))
        start += length
    return [slices[index] for index in random.permutation(count)], start + 8


@pytest.mark.parametrize(
    ("cls", "dtype", "count"),
    [
        (ol.optimizer.AdamW, "float32", 400),
        (ol.optimizer.AdamW, "bfloat16", 400),
        (ol.optimizer.Lamb, "float64", 100),
    ],
)
def test_each_element_is_updated_once_and_no_gap_is_touched(cls, dtype, count):
    slices, size = ragged(count)
    (start,), results = normal([size], 0, dtype), []
    for move in np.array, put:
        buffer = move(start)
        weights = [buffer[part] for part in slices]
        optimizer = cls(0.1, parameters=weights)
        for step in 1, 2:
            flat = move(normal([size], step, dtype)[0])
            gradients = [None if n % 7 == step else flat[part] for n, part in enumerate(slices)]
            optimizer.apply_gradients(zip(weights, gradients, strict=True))
        results.append((fetch(buffer), optimizer))
    (expected, on_cpu), (actual, on_gpu) = results
    assert_near(actual, expected)
    assert_same_state(on_gpu, on_cpu)
    gaps = np.ones(size, bool)
    for part in slices:
        gaps[part] = False
    assert_identical(actual[gaps], start[gaps])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_lane_draws_the_noise_of_its_own_index(dtype):
    host = normal([3 * CHUNK + 5], 0, dtype)
    device = [put(host[0])]
    train(ol.optimizer.SGD(0.125, host, multi_precision=False), host)
    train(ol.optimizer.SGD(0.125, device, multi_precision=False), device, arrange=put)
    assert_identical(fetch(device[0]), host[0])


@pytest.mark.parametrize("width", [1, 12, 1001, CHUNK + 4])
def test_lazy_rows_may_straddle_chunks(width, monkeypatch):
    if devices.simulated():  # its kernel for summing rows has a test of its own

        def coalesce(rows, values):
            return tuple(map(put, cpu_rows.coalesce(fetch(rows), fetch(values), height)))

        monkeypatch.setattr(cuda_rows, "coalesce", coalesce)
    height = 6 * CHUNK // width + 3
    pair = Pair(ol.optimizer.AdamW, shapes=[(height, width)], lazy_mode=True)
    for seed in range(2):
        rows = np.random.default_rng(seed).integers(height, size=height)
        pair.step([ol.SparseRows(rows, normal([(height, width)], seed)[0])])
    pair.assert_agree()
