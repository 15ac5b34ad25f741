"""Adam on an embedding table, with a new batch of rows at each step."""

from functools import partial
from itertools import cycle

import numpy as np

from benchmarks import Workload


def data(height, width, count):
    random = np.random.default_rng(0)
    values = random.standard_normal((count, width), np.float32)
    # Enough batches that their rows do not stay in the cache.
    return (
        random.random((height, width), np.float32),
        random.integers(height, size=(64, count)),
        values,
    )


def warmed(call):
    """Touch the state of every row that will be used."""
    for _ in range(64):
        call()
    return call


def ours(*sizes):
    import oarlock as ol

    table, batches, values = data(*sizes)
    optimizer, rows = ol.optimizer.Adam(parameters=[table], lazy_mode=True), cycle(batches)
    return warmed(lambda: optimizer.apply_gradients([(table, ol.SparseRows(next(rows), values))]))


def with_torch(*sizes):
    import torch

    table, batches, values = map(torch.from_numpy, data(*sizes))
    optimizer, rows = torch.optim.SparseAdam([table.requires_grad_()]), cycle(batches[:, None])
    sparse = partial(torch.sparse_coo_tensor, size=table.shape, check_invariants=False)

    def call():
        table.grad = sparse(next(rows), values)
        optimizer.step()

    return warmed(call)


def with_paddle(*sizes):
    """Only a backward pass makes its sparse gradient, and that is not timed."""
    import paddle

    table, batches, values = data(*sizes)
    layer = paddle.nn.Embedding(*table.shape, sparse=True)
    optimizer = paddle.optimizer.Adam(parameters=layer.parameters(), lazy_mode=True)
    rows, seed = cycle(map(paddle.to_tensor, batches)), paddle.to_tensor(values)

    def before():
        optimizer.clear_grad(set_to_zero=False)
        layer(next(rows)).backward(seed)

    step = partial(optimizer.step)
    step.before = before
    return step


SETUPS = {"oarlock": ours, "torch": with_torch, "paddle": with_paddle}
WORKLOADS = [
    Workload("Adam, lazy_mode, 4096 of 1000000x64", SETUPS, (10**6, 64, 4096), 3),
    Workload("Adam, lazy_mode, 100 of 30000x20", SETUPS, (30000, 20, 100)),
]
