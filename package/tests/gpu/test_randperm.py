"""The GPU gives the CPU's order."""

import numpy as np
import pytest

import oarlock as ol
from oarlock._kernels.random import shuffle, streams
from oarlock._runtime import devices
from tests.io import reference


@pytest.mark.parametrize("n", [0, 1, 2048, 2049, 4096, 4097])
def test_the_order_is_the_same_as_on_the_cpu(n):
    order = ol.randperm(n, generator=3, place="gpu")
    assert order.place == devices.resolve("gpu")
    assert order.tolist() == reference.order(n, 3, 0)


def test_a_full_grid_writes_each_position_and_nothing_beyond():
    n = 1_000_003
    if devices.simulated():  # run the threads one by one, compiled for the CPU
        from oarlock._runtime.compiler import kernel

        @kernel
        def grid(address, threads, network):
            for thread in range(threads):
                shuffle.fill_as_thread(address, thread, threads, network)

        padded = np.full(n + 2, -1)
        order = padded[1:-1]
        grid(devices.address(order), 489 * 256, shuffle.network(streams.name(3, 0), n))
        assert padded[0] == padded[-1] == -1
    else:
        order = ol.randperm(n, generator=3, place="gpu").cpu().numpy()
    np.testing.assert_array_equal(order, reference.feistel(n, 3, 0))
