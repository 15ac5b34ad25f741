"""Shuffling, epochs of batches and weighted draws."""

import importlib
from collections import deque
from functools import partial

import numpy as np

from benchmarks import Workload

BATCH_SIZE = 256
MODULES = {"oarlock": "oarlock.io", "torch": "torch.utils.data", "paddle": "paddle.io"}


def each_library(setup):
    """Bind a setup to each library's sampler module; their arguments agree."""

    def bound(module, *args):
        return setup(importlib.import_module(module), *args)

    return {label: partial(bound, module) for label, module in MODULES.items()}


def drain(make_pass):
    return lambda: deque(make_pass(), maxlen=0)


def randperm(library, n):
    return partial(importlib.import_module(library).randperm, n)


def numpy_randperm(n):
    return partial(np.random.default_rng(0).permutation, n)


def subset_batches(io, n):
    indices = np.random.default_rng(0).choice(2 * n, n, replace=False).tolist()
    sampler = io.SubsetRandomSampler(indices)
    return io.BatchSampler(sampler=sampler, batch_size=BATCH_SIZE, drop_last=False)


def subset_epoch(io, n):
    return drain(subset_batches(io, n).__iter__)


def subset_epoch_as_arrays(n):
    import oarlock as ol

    return drain(subset_batches(ol.io, n).arrays)


def numpy_batches(indices, lists, rank=0, ranks=1):
    """An epoch as one writes it by hand: shuffle everything, and cut it up."""
    generator = np.random.default_rng(0)

    def batches():
        order = generator.permutation(indices)[rank::ranks]
        parts = (order[start : start + BATCH_SIZE] for start in range(0, len(order), BATCH_SIZE))
        return map(np.ndarray.tolist, parts) if lists else parts

    return batches


def numpy_subset_epoch(n, lists=True):
    return drain(numpy_batches(np.random.default_rng(0).choice(2 * n, n, replace=False), lists))


def numpy_random_epoch(n):
    generator = np.random.default_rng(0)
    return lambda: generator.permutation(n).tolist()


def numpy_first_batch(n):
    batches = numpy_batches(n, lists=True)
    return lambda: next(batches())


def numpy_rank_epoch(n):
    return drain(numpy_batches(n, lists=True, rank=3, ranks=8))


def random_epoch(io, n):
    return partial(list, io.RandomSampler(range(n)))


def first_batch(io, n):
    sampler = io.RandomSampler(range(n))
    batches = io.BatchSampler(sampler=sampler, batch_size=BATCH_SIZE, drop_last=False)
    return lambda: next(iter(batches))


def rank_epoch(io, n):
    if hasattr(io, "DistributedBatchSampler"):
        return drain(io.DistributedBatchSampler(range(n), BATCH_SIZE, 8, 3, True).__iter__)
    return drain(io.BatchSampler(io.DistributedSampler(range(n), 8, 3), BATCH_SIZE, False).__iter__)


def weights(n):
    return np.random.default_rng(0).exponential(size=n)


def weighted_epoch(io, n, draws, replacement):
    return partial(list, io.WeightedRandomSampler(weights(n), draws, replacement))


def numpy_weighted(n, draws, replacement):
    chances, generator = weights(n), np.random.default_rng(0)
    chances /= chances.sum()
    return lambda: generator.choice(n, draws, replacement, chances).tolist()


RANDPERM = {label: partial(randperm, label) for label in MODULES} | {"numpy": numpy_randperm}
SUBSET = each_library(subset_epoch) | {"numpy": numpy_subset_epoch}
del SUBSET["paddle"]  # it indexes a tensor for each item, which takes far too long to repeat
WEIGHTED = each_library(weighted_epoch) | {"numpy": numpy_weighted}

WORKLOADS = [
    Workload("randperm, 50K", RANDPERM, (50_000,)),
    Workload("randperm, 1.3M", RANDPERM, (1_300_000,), target=3),
    Workload("randperm, 20M", RANDPERM, (20_000_000,), target=5),
    Workload("SubsetRandomSampler epoch, 1.3M, lists", SUBSET, (1_300_000,), target=10),
    Workload(
        "SubsetRandomSampler epoch, 1.3M, arrays",
        SUBSET
        | {"oarlock": subset_epoch_as_arrays, "numpy": partial(numpy_subset_epoch, lists=False)},
        (1_300_000,),
        target=30,
    ),
    Workload(
        "RandomSampler epoch, 100",
        each_library(random_epoch) | {"numpy": numpy_random_epoch},
        (100,),
        target={"torch": 1},
    ),
    Workload(
        "RandomSampler first batch, 2M",
        each_library(first_batch) | {"numpy": numpy_first_batch},
        (2_000_000,),
    ),
    Workload(
        "DistributedBatchSampler epoch, 1.3M, 8 ranks",
        each_library(rank_epoch) | {"numpy": numpy_rank_epoch},
        (1_300_000,),
    ),
    Workload("WeightedRandomSampler, 1M from 1M", WEIGHTED, (10**6, 10**6, True), target=2),
    Workload("WeightedRandomSampler, 100K from 1K", WEIGHTED, (1000, 10**5, True), target=2),
    Workload(
        "WeightedRandomSampler, 100K from 1M, no replacement",
        WEIGHTED,
        (10**6, 10**5, False),
        target=2,
    ),
]
