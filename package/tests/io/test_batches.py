"""Batches, on one rank and on several."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oarlock as ol
from oarlock.io import BatchSampler, DistributedBatchSampler, RandomSampler

from . import reference
from .launchers import VARIABLES


def chunks(items, size, drop_last=False):
    batches = [items[start : start + size] for start in range(0, len(items), size)]
    return [batch for batch in batches if len(batch) == size or not drop_last]


def flat(batches):
    return [index for batch in batches for index in batch]


def check(batches, expected):
    """Check two passes, one as lists and one as arrays."""
    lists, arrays = list(batches), list(batches.arrays())
    assert lists == [array.tolist() for array in arrays] == expected
    assert {type(index) for index in flat(lists)} <= {int}
    assert {array.dtype for array in arrays} <= {np.dtype(np.int64)}
    assert len(batches) == len(expected)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    ("n", "size"), [(0, 3), (2, 3), (6, 3), (7, 1), (40_000, 999), (40_000, 17_000)]
)
def test_batches_are_the_epoch_cut_up(n, size, drop_last):
    check(
        BatchSampler(range(n), None, False, size, drop_last), chunks([*range(n)], size, drop_last)
    )
    batches = BatchSampler(range(n), None, True, size, drop_last, generator=1)
    assert list(batches) == chunks(reference.order(n, 1, 0), size, drop_last)
    arrays = [array.tolist() for array in list(batches.arrays())]
    assert arrays == chunks(reference.order(n, 1, 1), size, drop_last)


class Own(ol.io.Sampler):
    def __init__(self):  # as users write it, with no call of the base's
        pass

    def __iter__(self):
        return iter(np.array([4, 2, 0], np.int32))

    def __len__(self):
        return 3


class Overriding(RandomSampler):
    def __iter__(self):
        return (index for index in sorted(super().__iter__(), reverse=True) if index % 2 == 0)

    def __len__(self):
        return 3


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    "sampler",
    [
        Own(),
        Overriding(range(6)),
        [4, 2, 0],
        range(4, -1, -2),
        np.uint8([4, 2, 0]),
        ol.to_tensor([4, 2, 0]),
        pd.Series([4, 2, 0]),
    ],
    ids=lambda sampler: type(sampler).__name__,
)
def test_any_source_of_indices_is_batched(sampler, drop_last):
    check(BatchSampler(None, sampler, False, 2, drop_last), chunks([4, 2, 0], 2, drop_last))


def test_a_list_shuffled_in_place_is_seen_and_never_written():
    indices = np.array([0, 1, 2])
    batches = BatchSampler(sampler=indices, batch_size=3)
    next(batches.arrays())[:] = 9
    indices[:2] = 1, 0
    assert list(batches) == [[1, 0, 2]]


def test_a_mask_is_batched_as_its_positions():
    check(BatchSampler(sampler=[False, False, True, True], batch_size=3), [[2, 3]])


def test_a_subclass_that_makes_its_own_batches_gives_them_as_arrays():
    class Reversed(BatchSampler):
        def __iter__(self):
            return (batch[::-1] for batch in super().__iter__())

    check(Reversed(range(3), batch_size=2), [[1, 0], [2]])


def test_keys_pass_through_and_a_used_up_iterator_is_an_error():
    batches = BatchSampler(sampler=iter([(0, "small"), (1, "large")]), batch_size=2)
    assert list(batches) == [[(0, "small"), (1, "large")]]
    with pytest.raises(ValueError, match="used up"):
        list(batches)


def test_base_classes_say_what_to_define():
    with pytest.raises(NotImplementedError, match="Dataset must define __len__"):
        BatchSampler(ol.io.Dataset())
    with pytest.raises(NotImplementedError, match="Sampler must define __iter__"):
        next(iter(BatchSampler(sampler=ol.io.Sampler())))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "exactly one"),
        ({"dataset": [0], "sampler": [0]}, ValueError, "exactly one"),
        ({"sampler": [0], "shuffle": True}, ValueError, "only to a dataset"),
        ({"dataset": [0], "generator": 0}, ValueError, "without shuffle"),
        ({"dataset": [0], "batch_size": 0}, ValueError, "batch_size"),
        ({"dataset": RandomSampler([0])}, TypeError, "pass it as sampler="),
        ({"sampler": 32}, TypeError, "iterable"),
    ],
)
def test_bad_batch_samplers_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        BatchSampler(**options)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.integers(0, 40), st.integers(1, 5), st.integers(1, 6), *[st.booleans()] * 3)
def test_ranks_share_an_epoch(n, size, ranks, shuffle, drop_last, pad):
    order = reference.order(n, 7, 0) if shuffle else list(range(n))
    if pad:
        order += (order * ranks)[: -n % ranks]
    steps = chunks(order, size * ranks, drop_last)
    for rank in range(ranks):
        batches = DistributedBatchSampler(
            range(n), size, ranks, rank, shuffle, drop_last, seed=7, pad=pad
        )
        own = [np.array_split(step, ranks)[rank].tolist() for step in steps]
        assert list(batches) == [batch for batch in own if batch]
        assert len(batches) == sum(map(bool, own))
        assert all(own) or not pad


@pytest.mark.parametrize("n", [5, 50_001])
def test_evaluation_sees_each_item_once(n):
    ranks = [DistributedBatchSampler(range(n), 3, 4, rank, True, pad=False) for rank in range(4)]
    assert sorted(flat(flat(rank.arrays() for rank in ranks))) == list(range(n))


def test_a_subclass_can_share_out_the_items_from_paddles_attributes():
    class Strided(DistributedBatchSampler):
        def __iter__(self):
            places = range(self.local_rank, self.total_size, self.nranks)
            yield [(place + self.epoch) % len(self.dataset) for place in places]
            self.epoch += 1

    batches = Strided(range(5), 3, 2, 1)
    assert (batches.num_samples, list(batches), list(batches)) == (3, [[1, 3, 0]], [[2, 4, 1]])


def test_a_peek_or_a_global_seed_leaves_a_rank_in_step():
    batches = DistributedBatchSampler(range(20), 20, 1, 0, True)
    next(iter(batches))
    ol.seed(5)
    assert list(batches) == [reference.order(20, 0, 0)]
    ol.seed(5)
    assert (batches.epoch, list(batches)) == (1, [reference.order(20, 0, 1)])
    batches.set_epoch(8)
    assert list(batches) == [reference.order(20, 0, 8)]


@pytest.mark.parametrize("launcher", VARIABLES)
def test_the_launcher_gives_rank_and_size(launch, launcher):
    assert list(DistributedBatchSampler(range(3), 3)) == [[0, 1, 2]]
    launch("srun", 0, 2)  # which started the other launcher, once on each node
    launch(launcher, 2, 3)
    assert list(DistributedBatchSampler(range(3), 3)) == [[2]]
    assert list(DistributedBatchSampler(range(3), 3, rank=1)) == [[1]]
    assert list(DistributedBatchSampler(range(3), 3, num_replicas=1)) == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("launched", "options", "message"),
    [
        ((0, 1), {"num_replicas": 2, "rank": 2}, r"below num_replicas \(2\), not 2"),
        ((0, 1), {"num_replicas": 2, "rank": -1}, "rank must be at least 0"),
        ((0, 1), {"num_replicas": 2}, "pass rank as well"),
        ((1, 4), {"num_replicas": 2}, "one of 4"),
        (("first", 2), {}, "RANK"),
    ],
)
def test_bad_ranks_are_refused(launch, launched, options, message):
    launch("torchrun", *launched)
    with pytest.raises(ValueError, match=message):
        DistributedBatchSampler(range(4), 1, **options)
