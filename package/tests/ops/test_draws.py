"""Random tensors have their distributions, whatever the threads."""

import numpy as np
import pytest
from scipy import stats

import oarlock as ol
from oarlock._kernels.operations import draws

COUNT = 200_000
DRAWS = {
    "rand": lambda count: ol.rand([count]),
    "rand, float64": lambda count: ol.rand([count], "float64"),
    "randn": lambda count: ol.randn([count]),
    "randn, float64": lambda count: ol.randn([count], "float64"),
    "randint": lambda count: ol.randint(-5, 2**32 - 5, [count]),
    "randint, wide": lambda count: ol.randint(-(2**63), 2**62, [count]),
}
LAWS = {
    "rand": stats.uniform(),
    "randn": stats.norm(),
    "randint": stats.uniform(-5, 2**32),
    "randint, wide": stats.uniform(-(2.0**63), 3 * 2.0**62),
}


def drawn(name, count=COUNT, seed=0):
    ol.seed(seed)
    return DRAWS[name](count).numpy().astype(float)


@pytest.mark.parametrize("name", DRAWS)
def test_values_follow_their_law_and_are_unrelated(name):
    values = drawn(name)
    assert stats.kstest(values, LAWS[name.removesuffix(", float64")].cdf).pvalue > 0.001
    others = [np.roll(values, 1), np.roll(values, 16), DRAWS[name](COUNT), drawn(name, seed=1)]
    assert abs(np.corrcoef(values, others)[0, 1:]).max() < 4 / COUNT**0.5


@pytest.mark.parametrize("name", DRAWS)
def test_a_value_depends_on_the_seed_and_its_index_alone(name):
    np.testing.assert_array_equal(drawn(name)[:1001], drawn(name, 1001))


def test_the_bits_are_those_of_splitmix64():
    # Its first three outputs from the seed 1234567, as published.
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    found = draws.uniform(1234567, (4,), ol.float64, 0.0, 1.0, 1.0)
    assert found[1:].tolist() == [(bits >> 11) / 2**53 for bits in published]


def test_the_tails_of_the_normal_are_there():
    beyond = (abs(drawn("randn", 4 * 10**6)) > 4).sum()
    assert stats.binomtest(beyond, 4 * 10**6, 2 * stats.norm.sf(4)).pvalue > 0.001


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_upper_bound_is_never_drawn(dtype):
    values = ol.uniform([COUNT], dtype, 100, 101, seed=1).numpy().astype(float)
    assert 100 <= values.min() < values.max() < 101


def test_every_integer_of_a_small_range_is_as_likely():
    ol.seed(0)
    assert stats.chisquare(np.bincount(ol.randint(0, 7, [COUNT]).numpy())).pvalue > 0.001
    assert ol.randint(-(2**63), 2**63, [100]).numpy().min() < 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_takes_no_draw_out_of_its_interval(dtype):
    values = ol.uniform([COUNT], dtype, min=1.0001, max=1.1).numpy().astype(float)
    assert 1.0001 <= values.min() < 1.01
    assert 1.09 < values.max() < 1.1
    with pytest.raises(ValueError, match="has no number from"):
        ol.uniform([1], dtype, min=1.0001, max=1.0002)


@pytest.mark.parametrize("low", [0, 2**63 - 2, 2**64 - 4])
def test_unsigned_integers_reach_the_top_of_their_type(low):
    high = 2**64 if low == 0 else low + 4
    values = ol.randint(low, high, [400], "uint64").tolist()
    assert {4 * (value - low) // (high - low) for value in values} == {0, 1, 2, 3}
    alone = ol.randint(low, high, [], "uint64")
    alone.set_value(1)
    assert alone.item() == 1
