"""Orders look random. Every measure is also shown to catch a deliberately weakened shuffle."""

import functools
import itertools
import math
from collections import Counter

import numpy as np
import pytest

import oarlock as ol

from . import reference

LIMIT = 4.5  # standard deviations
EPOCHS = 200
SIZES = [127, 128, 129, 2047, 2048, 2049, 4095, 4096, 4097, 6000, 8191, 8192, 8193]
BINS = 16


def deviation(counts, expected):
    """Return a chi-squared statistic as a standard normal one (Wilson and Hilferty)."""
    counts, expected = np.ravel(counts), np.ravel(expected) * np.ones(np.size(counts))
    return normal(((counts - expected) ** 2 / expected).sum(), counts.size - 1)


def normal(chi_squared, freedom):
    variance = 2 / (9 * freedom)
    return abs((chi_squared / freedom) ** (1 / 3) - 1 + variance) / math.sqrt(variance)


def dependence(first, second):
    """Measure how far two arrays of bins are from independent."""
    counts = np.bincount((first * BINS + second).ravel(), minlength=BINS**2).reshape(BINS, BINS)
    expected = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    return normal(((counts - expected) ** 2 / expected).sum(), (BINS - 1) ** 2)


def bins(items):
    """Bin items by their high bits and by their low bits, which a Feistel network keeps apart."""
    return items * BINS // items.shape[1], items % BINS


def by_position(orders):
    positions = np.broadcast_to(np.arange(orders.shape[1]), orders.shape)
    return max(itertools.starmap(dependence, itertools.product(bins(positions), bins(orders))))


def by_neighbours(orders):
    """Measure the gaps between items that are near, or one row of the network apart."""
    n = orders.shape[1]
    worst = 0
    for distance in 1, 2, 2 ** ((n - 1).bit_length() // 2):
        gaps = (orders[:, distance:] - orders[:, :-distance]) % n
        worst = max(worst, deviation(np.bincount(gaps.ravel())[1:], gaps.size / (n - 1)))
    return worst


def by_epoch(orders):
    return max(dependence(binned[:-1], binned[1:]) for binned in bins(orders))


@functools.cache
def epochs(n):
    sampler = ol.io.BatchSampler(range(n), shuffle=True, batch_size=n, generator=n)
    return np.array([next(sampler.arrays()) for _ in range(EPOCHS)])


@pytest.mark.parametrize("measure", [by_position, by_neighbours, by_epoch])
@pytest.mark.parametrize("n", SIZES)
def test_epochs_look_independent(n, measure):
    assert measure(epochs(n)) < LIMIT


@pytest.mark.parametrize("measure", [by_position, by_neighbours, by_epoch])
@pytest.mark.parametrize("n", [129, 4096])
def test_neighbouring_seeds_look_independent(n, measure):
    orders = [ol.randperm(n, generator=seed).numpy() for seed in range(EPOCHS)]
    assert measure(np.array(orders)) < LIMIT


@pytest.mark.parametrize(
    ("measure", "rounds"), [(by_position, 1), (by_neighbours, 2), (by_neighbours, 3), (by_epoch, 1)]
)
def test_too_few_rounds_are_caught(measure, rounds):
    orders = [reference.feistel(4096, 0, epoch, rounds=rounds) for epoch in range(EPOCHS)]
    assert measure(np.array(orders)) > LIMIT


def test_reshuffling_only_most_of_the_last_epoch_is_caught():
    rng, orders = np.random.default_rng(0), [np.arange(4096)]
    for _ in range(EPOCHS):
        moved, order = np.flatnonzero(rng.random(4096) < 0.97), orders[-1].copy()
        order[moved] = rng.permutation(order[moved])
        orders.append(order)
    assert by_epoch(np.array(orders)) > LIMIT


def by_permutation(n, shuffle):
    seen = Counter(tuple(shuffle()) for _ in range(max(6000, 30 * math.factorial(n))))
    counts = [seen[order] for order in itertools.permutations(range(n))]
    return deviation(counts, seen.total() / len(counts))


@pytest.mark.parametrize("n", range(2, 7))
def test_every_permutation_of_a_few_items_is_equally_likely(n):
    sampler = ol.io.RandomSampler(range(n), generator=n)
    assert by_permutation(n, lambda: sampler) < LIMIT


@pytest.mark.parametrize("n", range(3, 7))
def test_swapping_with_any_position_is_caught(n):
    rng = np.random.default_rng(0)

    def naive():
        order = list(range(n))
        for i, j in enumerate(rng.integers(n, size=n).tolist()):
            order[i], order[j] = order[j], order[i]
        return order

    assert by_permutation(n, naive) > LIMIT


def test_odd_and_even_permutations_both_come():
    """A Feistel network that mixes by exclusive or gives only even ones."""

    def cycles(order):
        count = 0
        for item in range(len(order)):
            count += order[item] >= 0
            while order[item] >= 0:
                order[item], item = -1, order[item]
        return count

    odd = sum(cycles(order.tolist()) % 2 for order in epochs(4096))
    assert abs(odd - EPOCHS / 2) < LIMIT * math.sqrt(EPOCHS) / 2


@pytest.mark.parametrize("n", [10**9, 2**32 + 1, 2**50])
def test_the_head_of_a_huge_order_is_spread_evenly(n):
    items = np.array(list(ol.io.RandomSampler(range(n), num_samples=50_000, generator=0)))
    assert len(set(items.tolist())) == len(items)
    for binned in items * BINS // n, items % BINS:
        assert deviation(np.bincount(binned), len(items) / BINS) < LIMIT
        assert dependence(binned[:-1], binned[1:]) < LIMIT


@pytest.mark.parametrize("draws", [2000, 200_000])
def test_draws_with_replacement_are_uniform_and_independent(draws):
    items = np.array(list(ol.io.RandomSampler(range(BINS), True, draws, generator=0)))
    assert deviation(np.bincount(items), draws / BINS) < LIMIT
    assert dependence(items[:-1], items[1:]) < LIMIT


def by_weight(items, weights):
    counts, positive = np.bincount(items, minlength=len(weights)), weights > 0
    assert not counts[~positive].any()
    return deviation(counts[positive], weights[positive] / weights.sum() * len(items))


WEIGHTS = {
    "few": np.array([0, 2, 1, 0, 0.5]),
    "equal": np.full(49, 0.1),
    "one heavy": np.array([1.0] * 100 + [900]),
    "many, half zero": np.random.default_rng(0).uniform(1, 9, 4096) * (np.arange(4096) % 2),
}


@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)
@pytest.mark.parametrize("scale", [1, 1e-310, 1e305])
def test_frequencies_match_the_weights(weights, scale):
    sampler = ol.io.WeightedRandomSampler(weights * scale, 300_000, generator=1)
    assert by_weight(list(sampler), weights) < LIMIT


def test_slightly_wrong_weights_are_caught():
    weights = WEIGHTS["few"]
    sampler = ol.io.WeightedRandomSampler(weights**1.03, 300_000, generator=1)
    assert by_weight(list(sampler), weights) > LIMIT


def test_successive_weighted_draws_are_independent():
    items = np.array(list(ol.io.WeightedRandomSampler(range(1, BINS + 1), 300_000, generator=0)))
    assert dependence(items[:-1], items[1:]) < LIMIT


def by_sequence(weights, count, draw):
    seen = Counter(tuple(draw()) for _ in range(8000))
    sequences = list(itertools.permutations(np.flatnonzero(weights).tolist(), count))
    assert set(seen) <= set(sequences)
    chances = [
        math.prod(
            weights[i] / (weights.sum() - weights[list(s[:k])].sum()) for k, i in enumerate(s)
        )
        for s in sequences
    ]
    return deviation([seen[s] for s in sequences], np.array(chances) * seen.total())


@pytest.mark.parametrize(("count", "scale"), [(1, 1), (2, 1e-320), (2, 1e307), (4, 1)])
def test_without_replacement_each_draw_follows_the_weights_that_are_left(count, scale):
    weights = np.array([1.0, 0, 2, 3, 4])
    sampler = ol.io.WeightedRandomSampler(weights * scale, count, False, generator=0)
    assert by_sequence(weights, count, lambda: sampler) < LIMIT


def test_sorting_by_weight_times_uniform_is_caught():
    weights, rng = np.array([1.0, 0, 2, 3, 4]), np.random.default_rng(0)
    assert by_sequence(weights, 2, lambda: np.argsort(-weights * rng.random(5))[:2]) > LIMIT


def test_a_long_draw_without_replacement_follows_the_weights():
    weights = np.tile([1.0, 0, 2, 5], 250_000)
    items = np.array(list(ol.io.WeightedRandomSampler(weights, 5000, False, generator=0)))
    assert len(set(items.tolist())) == 5000
    assert by_weight(items % 4, weights[:4]) < LIMIT  # so few are taken that the mix stays


@pytest.mark.parametrize("shuffle", [False, True])
def test_padding_favours_no_item(shuffle):
    ranks = [ol.io.DistributedBatchSampler(range(9), 2, 4, rank, shuffle) for rank in range(4)]
    items = [i for _ in range(900) for rank in ranks for batch in rank for i in batch]
    repeats = np.bincount(items) - 900
    assert repeats.sum() == 3 * 900
    assert np.abs(repeats - 300).max() <= (LIMIT * math.sqrt(200) if shuffle else 0)
