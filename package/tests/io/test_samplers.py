"""Orders, seeds and inputs of the samplers that give one index at a time."""

import hashlib
import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oarlock as ol
from oarlock.io import RandomSampler, SubsetRandomSampler, WeightedRandomSampler
from tests.processes import python

from . import reference

RANDOM = {
    "random": lambda n, **options: RandomSampler(range(n), **options),
    "replacement": lambda n, **options: RandomSampler(range(n), True, **options),
    "subset": lambda n, **options: SubsetRandomSampler(np.arange(n) * 3, **options),
    "weighted": lambda n, **options: WeightedRandomSampler(range(1, n + 1), n, **options),
    "weighted once": lambda n, **options: WeightedRandomSampler(
        range(1, n + 1), n, False, **options
    ),
    "batch": lambda n, **options: ol.io.BatchSampler(range(n), None, True, 7, **options),
}
each_random = pytest.mark.parametrize("make", RANDOM.values(), ids=RANDOM)


@pytest.mark.parametrize("n", [0, 1, 2, 100, 2048, 2049, 4096, 4097, 40_000])
def test_an_epoch_is_the_promised_permutation(n):
    sampler = RandomSampler(range(n), generator=-5)
    for epoch in range(2):
        order = list(sampler)
        assert order == reference.order(n, -5, epoch)
        assert sorted(order) == list(range(n))


@pytest.mark.parametrize("n", [10**9, 2**31, 2**32 + 1, 2**61 + 1, 2**62])
def test_the_end_of_a_huge_epoch_is_reached_at_once(n):
    sampler = RandomSampler(range(n))
    sampler.set_state_dict({"seed": 3, "epoch": 9, "position": n - 100})
    assert (
        list(itertools.islice(sampler, 101))
        == reference.feistel(n, 3, 9, range(n - 100, n)).tolist()
    )


PINNED = {
    ("random", 10): "8cbc8a380f19",
    ("random", 5000): "0d85958c5e64",
    ("replacement", 10): "1c62e631a6c1",
    ("replacement", 5000): "c9f2b63c4155",
    ("subset", 10): "9619a1408393",
    ("subset", 5000): "928626a09445",
    ("weighted", 10): "627047832b38",
    ("weighted", 5000): "5988348fb4dd",
    ("weighted once", 10): "404407c5a4b1",
    ("weighted once", 5000): "fe9735ad9d7b",
    ("batch", 10): "e22c072f8823",
    ("batch", 5000): "187e7399c8ce",
}


@pytest.mark.parametrize(("kind", "n"), PINNED)
def test_orders_never_change(kind, n):
    sampler = RANDOM[kind](n, generator=2024)
    text = repr([list(sampler), list(sampler)])
    assert hashlib.sha256(text.encode()).hexdigest()[:12] == PINNED[kind, n]


def test_the_number_of_threads_has_no_effect():
    before, n = ol.get_num_threads(), 600_001
    expected = reference.feistel(n, 1, 0)
    try:
        for threads in 1, 3:
            ol.set_num_threads(threads)
            np.testing.assert_array_equal(ol.randperm(n, generator=1).numpy(), expected)
    finally:
        ol.set_num_threads(before)


@pytest.mark.parametrize("make", [RandomSampler, SubsetRandomSampler])
def test_the_first_batch_of_a_billion_needs_no_table(make):
    next(iter(RandomSampler(range(10**6))))  # compiles
    tracemalloc.start()
    batch = next(iter(ol.io.BatchSampler(sampler=make(range(10**9)), batch_size=256)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(batch)) == 256
    assert peak < 10**6


@each_random
def test_seeding_again_repeats_the_epochs(make):
    sampler = make(50)
    ol.seed(1)
    first = [list(sampler), list(sampler)]
    ol.seed(1)
    assert [list(sampler), list(sampler)] == first
    ol.seed(1)
    assert list(make(50)) == first[0] != first[1]
    ol.seed(2)
    assert list(sampler) not in first


@each_random
def test_samplers_have_streams_of_their_own(make):
    ol.seed(1)
    first, second = make(50), make(50)
    orders = list(first), list(second)
    assert orders[0] != orders[1]
    ol.seed(1)
    first, second = make(50), make(50)
    ol.randperm(5)
    assert (list(second), list(first)) == orders[::-1]


@each_random
@pytest.mark.parametrize("generator", [int, np.int64, ol.Generator, np.random.default_rng])
def test_a_generator_overrides_the_global_seed(make, generator):
    sampler, twin = make(50, generator=generator(3)), make(50, generator=generator(3))
    expected = [list(twin), list(twin)]
    for order in expected:
        ol.seed(0)
        assert list(sampler) == order
    assert list(make(50, generator=generator(4))) not in expected


def test_with_no_seed_processes_differ_and_small_epochs_compile_nothing():
    script = (
        "import sys, oarlock as ol; print(list(ol.io.RandomSampler(range(99))));"
        "assert 'numba' not in sys.modules"
    )
    assert python("-c", script) != python("-c", script)


def test_a_generator_resumes_from_its_state():
    generator, other = ol.Generator(5), ol.Generator()
    first = ol.randperm(30, generator=generator).tolist()
    other.set_state_dict(generator.state_dict())
    second = ol.randperm(30, generator=generator).tolist()
    with pytest.raises(ValueError, match="at least 0"):
        other.set_state_dict({"seed": 1, "position": -1})
    assert ol.randperm(30, generator=other).tolist() == second != first


INDICES = {
    "list": [2, 3, 5],
    "numpy ints": list(np.array([2, 3, 5], np.int8)),
    "set": {5, 3, 2},
    "keys": dict.fromkeys([2, 3, 5]).keys(),
    "uint8": np.array([2, 3, 5], np.uint8),
    "big-endian": np.array([2, 3, 5], ">i4"),
    "strided": np.array([5, 0, 3, 0, 2])[::-2],
    "objects": np.array([2, 3, 5], object),
    "whole floats": np.array([2, 3, 5], np.float32),
    "bfloat16": np.array([2, 3, 5], ol.bfloat16),
    "tensor": ol.to_tensor([2, 3, 5]),
    "tensors": list(ol.to_tensor([2, 3, 5])),
    "series": pd.Series([2, 3, 5], index=[9, 1, 0]),
    "nullable series": pd.Series([2, 3, 5], dtype="Int64"),
    "index": pd.Index([2, 3, 5]),
    "mask": [False, False, True, True, False, True],
    "tensor mask": ol.to_tensor([False, False, True, True, False, True]),
    "series mask": pd.Series([0, 0, 1, 1, 0, 1], dtype="boolean"),
}


@pytest.mark.parametrize("indices", INDICES.values(), ids=INDICES)
def test_indices_come_as_users_hold_them(indices):
    order = list(SubsetRandomSampler(indices, generator=1))
    assert order == [[2, 3, 5][i] for i in reference.order(3, 1, 0)]
    assert {type(index) for index in order} == {int}


@pytest.mark.parametrize("indices", [range(9000, -3, -3), range(4), range(0), [], [False]])
def test_ranges_iterators_and_empty_subsets(indices):
    listed = [] if indices == [False] else list(indices)
    expected = [listed[i] for i in reference.order(len(listed), 1, 0)]
    for form in indices, iter(indices):
        sampler = SubsetRandomSampler(form, generator=1)
        assert (list(sampler), len(sampler)) == (expected, len(expected))


def test_indices_and_weights_are_copied_and_can_be_replaced():
    values = np.array([0, 1])
    subset, weighted = SubsetRandomSampler(values), WeightedRandomSampler(values, 3)
    values[:] = 7, 0
    assert (sorted(subset), list(weighted)) == ([0, 1], [1, 1, 1])
    with pytest.raises(ValueError, match="read-only"):
        weighted.weights[0] = 1
    subset.indices = weighted.weights = values
    assert (sorted(subset), list(weighted)) == ([0, 7], [0, 0, 0])


def test_a_dataset_may_grow_between_passes():
    data = [0]
    sampler = RandomSampler(data)
    assert list(sampler) == [0]
    data.append(0)
    assert sorted(sampler) == [0, 1]


@pytest.mark.parametrize("replacement", [True, False])
@pytest.mark.parametrize(
    "convert",
    [list, pd.Series, ol.to_tensor, iter, lambda w: np.array(w, ol.bfloat16), np.float16, np.uint8],
)
def test_weights_come_as_users_hold_them(convert, replacement):
    weights = [1.0, 0.0, 3.0, 2.0] * 5
    expected = list(WeightedRandomSampler(np.array(weights), 12, replacement, generator=0))
    assert list(WeightedRandomSampler(convert(weights), 12, replacement, generator=0)) == expected


def test_more_weights_than_float32_can_count():
    weights = np.zeros(2**24 + 2, np.float32)
    weights[-2:] = 1
    assert set(WeightedRandomSampler(weights, 100, generator=0)) == {2**24, 2**24 + 1}


def test_half_precision_weights_whose_sum_overflows():
    items = np.array(list(WeightedRandomSampler(np.ones(70_000, np.float16), 70_000, generator=0)))
    assert np.bincount(items // 10_000).tolist() == pytest.approx([10_000] * 7, rel=0.04)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.just(0.0) | st.floats(0, 1e308), min_size=1, max_size=40).filter(any))
def test_an_item_of_weight_zero_is_never_drawn(weights):
    positive = set(np.flatnonzero(weights).tolist())
    assert set(WeightedRandomSampler(weights, 1000, generator=0)) <= positive
    once = WeightedRandomSampler(weights, len(positive), False, generator=0)
    assert sorted(once) == sorted(positive)


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ([1, 2.5], ValueError, r"whole numbers.*indices\[1\] is 2.5"),
        (np.float32([2**24 + 1]), ValueError, "below 16777216 if held as float32"),
        (pd.Series([1, None], dtype="Int64"), ValueError, r"indices\[1\] is nan"),
        (pd.Series([True, None], dtype="boolean"), TypeError, "missing"),
        (np.uint64([2**63]), ValueError, r"below 2\*\*63"),
        (np.nonzero([0, 1, 1]), ValueError, r"one-dimensional, not of shape \(1, 2\)"),
        (pd.DataFrame({"a": [1, 2]}), ValueError, "one-dimensional"),
        ([[1], [2, 3]], ValueError, "one-dimensional"),
        (np.ma.array([1, 2], mask=[0, 1]), TypeError, "mask"),
        (["a"], TypeError, "numbers"),
        (np.array(["a"]), TypeError, "numbers"),
        ("12", TypeError, "list, range or array"),
        (5, TypeError, "list, range or array"),
    ],
)
def test_bad_indices_are_refused(indices, error, message):
    with pytest.raises(error, match=message):
        SubsetRandomSampler(indices)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 2, 1, 0], 3, False), "only 2 of the weights are positive"),
        (([1, np.nan], 1), r"weights\[1\] is nan"),
        (([1, np.inf], 1), r"weights\[1\] is inf"),
        (([-1, 2], 1), r"weights\[0\] is -1"),
        (([0, 0], 1), "positive"),
        (([], 1), "positive"),
        (([[1, 2]], 1), "one-dimensional"),
        (([1], 0), "num_samples"),
    ],
)
def test_bad_weights_are_refused_and_take_nothing_from_the_generator(arguments, message):
    generator = ol.Generator(0)
    with pytest.raises(ValueError, match=message):
        WeightedRandomSampler(*arguments, generator=generator)
    assert generator.state_dict()["position"] == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((10,), TypeError, r"range\(n\)"),
        ((range(3), False, 4), ValueError, "only 3 items"),
        (([], True, 4), ValueError, "empty"),
        ((range(3), "False"), TypeError, "replacement"),
        ((range(3), False, None, iter([0])), TypeError, "not an iterator of indices"),
        ((range(3), False, None, np.random.RandomState(0)), TypeError, "RandomState"),
    ],
)
def test_bad_random_samplers_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        RandomSampler(*arguments)
