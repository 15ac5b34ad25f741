"""Training in 16 bits loses no small update."""

import functools

import ml_dtypes
import numpy as np
import pytest
from sklearn.datasets import load_digits

import oarlock as ol
from oarlock.optimizer import SGD, Adam, AdamW, Momentum
from tests.optimizer.common import assert_identical, normal

each_narrow = pytest.mark.parametrize("dtype", [ol.float16, ol.bfloat16], ids=str)
COUNT = 1 << 16


def repeat(optimizer, weight, gradient, steps=1):
    for _ in range(steps):
        optimizer.apply_gradients([(weight, gradient)])
    return weight.astype(np.float64)


def test_float16_adam_survives_a_zero_and_a_tiny_gradient():
    weight = np.ones(2, np.float16)
    repeat(Adam(1e-3, parameters=[weight]), weight, np.array([0, 1e-4], np.float16))
    assert_identical(weight, np.array([1, 0.999], np.float16))


@each_narrow
def test_master_weights_gather_small_updates_in_all_67_elements(dtype):
    weight = np.ones(67, dtype)
    repeat(SGD(1e-3, [weight]), weight, weight.copy(), 100)
    assert_identical(weight, np.full(67, 0.9, dtype))


def test_float64_momentum_has_no_float32_in_it():
    weight, expected, velocity = np.ones(1), 1.0, 0.0
    for _ in range(10):
        velocity = 0.9 * velocity + 0.3
        expected -= 0.1 * velocity
    assert abs(repeat(Momentum(0.1, 0.9, [weight]), weight, [0.3], 10) - expected) < 1e-13


@each_narrow
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("share", [0, 1 / 64, 0.5, 0.75])
@pytest.mark.parametrize("where", ["one", "below two", "subnormal", "zero", "below normal"])
def test_stochastic_rounding_is_unbiased(dtype, sign, share, where):
    info = ml_dtypes.finfo(dtype)
    eps, least = float(info.eps), float(info.smallest_subnormal)
    low, gap = {
        "one": (1, eps),
        "below two": (2 - eps, eps),
        "subnormal": (3 * least, least),
        "zero": (0, least),
        "below normal": (float(info.smallest_normal) - least, least),
    }[where]
    weight = np.full(COUNT, sign * low, dtype)
    gradient = np.full(COUNT, -sign * share * gap, np.float32)
    gaps = (sign * repeat(SGD(1, [weight], multi_precision=False), weight, gradient) - low) / gap
    assert set(gaps) <= {0, 1}
    assert abs(gaps.mean() - share) <= 4.5 * np.sqrt(share * (1 - share) / COUNT)


@each_narrow
def test_rounding_noise_is_independent_between_steps_and_parameters(dtype):
    gap, weights = float(ml_dtypes.finfo(dtype).eps), [np.ones(COUNT, dtype) for _ in range(2)]
    optimizer = SGD(gap / 4, weights, multi_precision=False)
    for _ in range(64):
        optimizer.apply_gradients([(weight, np.full(COUNT, -1, dtype)) for weight in weights])
    first, second = ((weight.astype(np.float64) - 1) / gap for weight in weights)
    error = 4.5 / np.sqrt(COUNT)  # the count of steps up is binomial, with variance 12
    assert first.mean() == pytest.approx(16, abs=np.sqrt(12) * error)
    assert first.var() == pytest.approx(12, rel=np.sqrt(2) * error)
    assert abs(np.corrcoef(first, second)[0, 1]) < error
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < error


@each_narrow
def test_stochastic_rounding_keeps_what_is_not_finite(dtype):
    weight = np.repeat([np.inf, -np.inf, np.nan], 100).astype(dtype)
    expected = weight.astype(np.float64)
    with pytest.warns(RuntimeWarning, match="not finite"):
        result = repeat(SGD(1, [weight], multi_precision=False), weight, np.ones(300, dtype))
    np.testing.assert_array_equal(result, expected)


def test_a_bfloat16_moment_decays_by_less_than_its_rounding():
    weight = np.zeros(4096, np.float32)
    optimizer = Adam(parameters=[weight], use_lowprecision_moment=True)
    repeat(optimizer, weight, np.ones_like(weight))
    repeat(optimizer, weight, np.zeros_like(weight), 500)
    moment = optimizer.state_dict()["state"]["0"]["moment2"]
    assert moment.dtype == ol.bfloat16
    values = moment.astype(np.float64)  # rounding to nearest would leave them all at 0.001
    assert abs(values.mean() - 0.001 * 0.999**500) < 4.5 * values.std() / np.sqrt(len(values))


@functools.cache
def digits_accuracy(dtype, **options):
    """Train a small network wholly in ``dtype``, and test it on other images."""
    digits, random = load_digits(), np.random.default_rng(0)
    order = random.permutation(len(digits.data))
    images, labels = (digits.data[order] / 16).astype(dtype), digits.target[order]
    shapes = [(64, 48), (48,), (48, 10), (10,)]
    w1, b1, w2, b2 = parameters = [ol.Parameter((w / 8).astype(dtype)) for w in normal(shapes, 0)]

    def logits(rows):
        return ol.nn.functional.relu(ol.to_tensor(images[rows]) @ w1 + b1) @ w2 + b2

    optimizer = AdamW(1e-3, parameters=parameters, **options)
    for rows in random.integers(1200, size=(1500, 32)):
        optimizer.minimize(ol.nn.functional.cross_entropy(logits(rows), ol.to_tensor(labels[rows])))
        optimizer.clear_grad()
    assert {parameter.dtype for parameter in parameters} == {dtype}
    scores = logits(slice(1200, None)).numpy().astype(np.float32)
    return np.mean(scores.argmax(1) == labels[1200:])


@pytest.mark.parametrize("master", [True, False])
@pytest.mark.parametrize("narrow_moments", [False, True])
def test_digits_in_bfloat16_end_within_a_point_of_float32(master, narrow_moments):
    options = {"multi_precision": master, "use_lowprecision_moment": narrow_moments}
    assert digits_accuracy(ol.float32) > 0.95
    assert abs(digits_accuracy(ol.bfloat16, **options) - digits_accuracy(ol.float32)) <= 0.01


@pytest.mark.parametrize("cls", [AdamW, ol.optimizer.Lion, ol.optimizer.Muon])
def test_a_decay_below_float32s_rounding_is_applied_with_the_update(cls):
    def mean_after(decay):
        weight, random = np.full((40, 50), 1.5, np.float32), np.random.default_rng(0)
        # Lion's moves are all of one size, so only a rate that changes can dither their rounding.
        rate = ol.optimizer.lr.LambdaDecay(1e-4, lambda step: 1 + 0.5 * np.sin(step))
        optimizer = cls(rate, parameters=[weight], weight_decay=decay)
        for _ in range(1000):
            repeat(optimizer, weight, random.standard_normal(weight.shape, np.float32))
            rate.step()
        return weight.astype(float).mean()

    assert (mean_after(0.0) - mean_after(1e-4)) / (1.5 * 1000 * 1e-8) == pytest.approx(1, abs=0.2)
