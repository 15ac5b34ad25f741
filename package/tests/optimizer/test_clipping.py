"""Norms that others overflow or round away, and gradients that are not finite."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.nn import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from oarlock.optimizer import SGD
from tests.optimizer.common import assert_identical, each_dtype, each_optimizer, normal, train

each_norm = pytest.mark.parametrize("clip", [ClipGradByGlobalNorm, ClipGradByNorm])


@each_norm
@pytest.mark.parametrize(
    ("weights", "gradients", "unit"),
    [("f4", "f4", 1e19), ("f4", "f8", 1e200), ("f8", "f8", 1e200), ("f4", "f2", 1e4)],
)
def test_a_norm_whose_square_overflows_is_right(clip, weights, gradients, unit):
    w = np.zeros(2, weights)
    SGD(1.0, [w], grad_clip=clip(1)).apply_gradients(
        [(w, np.array([3 * unit, 4 * unit], gradients))]
    )
    np.testing.assert_allclose(w, [-0.6, -0.8], rtol=2 * np.finfo(weights).eps)


def test_the_norm_of_many_small_values_is_right():
    w = np.zeros(30_000_000, np.float32)
    gradient = np.broadcast_to(np.float32(0.01), w.shape)
    SGD(1.0, [w], grad_clip=ClipGradByGlobalNorm(1)).apply_gradients([(w, gradient)])
    assert round(-0.01 / float(w[-1]), 4) == 54.7723


def test_the_global_norm_spans_groups_and_leaves_out_exempt_parameters():
    a, b, exempt = np.zeros(1), np.zeros(1), ol.Parameter(np.zeros(1), need_clip=False)
    groups = [{"params": [a]}, {"params": [b, exempt]}]
    optimizer = SGD(1.0, groups, grad_clip=ClipGradByGlobalNorm(1))
    optimizer.apply_gradients([(a, [3.0]), (b, [4.0]), (exempt, [9.0])])
    np.testing.assert_allclose([a[0], b[0], exempt.item()], [-0.6, -0.8, -9], rtol=1e-15)


@each_optimizer
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_gradient_that_is_not_finite_skips_the_whole_step(cls, bad):
    weights, expected = normal([(4,), (3, 2)], 0), normal([(4,), (3, 2)], 0)
    first, second = (
        cls(0.01, parameters=w, grad_clip=ClipGradByGlobalNorm(1)) for w in (weights, expected)
    )
    train(first, weights, [0])
    gradients = normal([(4,), (3, 2)], 1)
    gradients[1][2, 1] = bad
    with pytest.warns(RuntimeWarning, match="not finite") as caught:
        first.apply_gradients(zip(weights, gradients, strict=True))
    assert caught[0].filename == __file__
    assert first.skipped_steps == 1
    assert_identical(train(first, weights, [1, 2]), train(second, expected))


@each_dtype
def test_clipping_by_value_does_not_hide_a_nan(dtype):
    w = np.zeros(3, dtype)
    gradient = np.array([np.nan, np.inf, -np.inf], dtype)
    with pytest.warns(RuntimeWarning, match="not finite"):
        SGD(1.0, [w], grad_clip=ClipGradByValue(1)).apply_gradients([(w, gradient)])
    assert w.tolist() == [0, -1, 1]


@pytest.mark.parametrize("clip", [ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue])
@pytest.mark.parametrize("limit", [-1, 0, float("nan")])
def test_a_limit_must_be_positive(clip, limit):
    with pytest.raises(ValueError, match="above 0"):
        clip(limit)
