"""A master weight is its 16-bit weight and the bits that this lacks."""

import ml_dtypes
import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer import SGD, AdamW, Momentum
from tests.optimizer.common import assert_identical, masters_of, normal, train

each_narrow = pytest.mark.parametrize("dtype", [ol.float16, ol.bfloat16], ids=str)
each_width = pytest.mark.parametrize("bits", [32, 24])


def every_finite(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        return values[np.abs(values) < ml_dtypes.finfo(dtype).max]


def move(optimizer, weight, change, steps=1):
    """Have SGD at a rate of 1 add to the weights."""
    for _ in range(steps):
        optimizer.apply_gradients([(weight, -np.broadcast_to(np.float32(change), weight.shape))])


@each_narrow
def test_32_bits_hold_any_float32_and_the_weight_is_its_nearest(dtype):
    random = np.random.default_rng(0)
    exact = np.float32(random.choice([-1, 1], 200_000) * 2.0 ** random.uniform(-16, 15, 200_000))
    ties = np.float32(1 + np.arange(512) * float(ml_dtypes.finfo(dtype).eps) / 2)
    exact = np.concatenate([exact, ties, -ties])
    weight = np.zeros(len(exact), dtype)
    move(optimizer := SGD(1.0, [weight]), weight, exact)
    assert_identical(weight, exact.astype(dtype))
    # Of the float32s that round to an even bfloat16, one has no place: that just below the tie.
    has_no_place = (exact.view(np.uint32) % 2**17 == 0x7FFF) & (dtype == ol.bfloat16)
    assert_identical(masters_of(optimizer).view(np.uint32), exact.view(np.uint32) + has_no_place)


@each_narrow
def test_a_run_with_32_bits_is_the_float32_run(dtype):
    (weight,) = normal([(30, 20)], 0, dtype)
    wide = weight.astype(np.float32)
    optimizers = [AdamW(0.001, parameters=[each]) for each in (weight, wide)]
    for step in range(20):
        (gradient,) = normal([weight.shape], step, dtype)
        for optimizer, each in zip(optimizers, (weight, wide), strict=True):
            optimizer.apply_gradients([(each, gradient)])
    np.testing.assert_allclose(masters_of(optimizers[0]), wide, rtol=2.0**-23, atol=2.0**-36)
    assert_identical(weight, wide.astype(dtype))


@each_narrow
@pytest.mark.parametrize("start", [1.0, -2.0, 0.0])
def test_24_bits_lose_no_update_however_small(dtype, start):
    weight, info = np.full(4096, start, dtype), ml_dtypes.finfo(dtype)
    gap = max(abs(start) * float(info.eps), 2.0**-24)
    change = 2.0**-11 * gap  # an eighth of the last of the 24 bits
    move(optimizer := SGD(1.0, [weight], master_bits=24), weight, change, 2048)
    moved = (masters_of(optimizer).astype(float) - start) / gap
    assert abs(moved.mean() - 1) < 0.01
    assert moved.std() < 1.2 * np.sqrt(2048 / 8) / 256
    assert abs(weight.astype(float) - masters_of(optimizer)).max() <= gap / 2


@each_narrow
@each_width
def test_whatever_is_written_to_a_weight_stays_whatever_its_low_bits_are(dtype, bits):
    written = every_finite(dtype)
    weight, info = np.zeros_like(written), np.iinfo(np.int16 if bits == 32 else np.int8)
    optimizer = SGD(1.0, [weight], master_bits=bits)
    for low in info.min, info.min + 1, -1, 1, info.max - 1, info.max:
        state = {"step": 1, "master_low": np.full(len(weight), low, info.dtype)}
        optimizer.set_state_dict({"state": {"0": state}})
        weight[:] = written
        move(optimizer, weight, 0.0)
        assert (weight == written).all()


@each_width
def test_a_weight_that_is_set_to_zero_is_exactly_zero(bits):
    (weight,) = normal([1000], 0, ol.bfloat16)
    train(optimizer := AdamW(0.01, parameters=[weight], master_bits=bits), [weight])
    weight[:] = 0
    assert not masters_of(optimizer).any()


@each_narrow
@each_width
def test_small_updates_add_up_though_the_weights_are_clamped_at_every_step(dtype, bits):
    weight = np.ones(1000, dtype)
    optimizer = SGD(1.0, [weight], master_bits=bits)
    for _ in range(500):
        move(optimizer, weight, np.repeat([2e-4, -2e-4], 500))
        np.clip(weight, dtype.type(0), dtype.type(1), out=weight)
    expected = np.repeat([1, 0.9], 500)
    assert abs(weight.astype(float) - expected).max() <= float(ml_dtypes.finfo(dtype).eps) / 2


@each_narrow
@each_width
@pytest.mark.parametrize("second", ["same array", "view", "stochastic"])
def test_two_optimizers_of_one_weight_both_keep_their_small_updates(dtype, bits, second):
    weight = np.ones(2000, dtype)
    first = SGD(1.0, [weight], master_bits=bits)
    view = weight[1:] if second == "view" else weight
    other = SGD(1.0, [view], multi_precision=second != "stochastic")
    for _ in range(200):
        move(first, weight, -0.001)
        move(other, view, 0.0005)
    # Each of the two masters holds back up to half a unit in the last place.
    assert abs(view.astype(float).mean() - 0.9) <= float(ml_dtypes.finfo(dtype).eps) / 2


def test_two_optimizers_of_one_weight_resume_exactly():
    def start(weight):
        return [AdamW(0.003, parameters=[weight]), Momentum(0.001, parameters=[weight])]

    def advance(optimizers, weight, steps):
        for step in steps:
            for optimizer in optimizers:
                train(optimizer, [weight], [step])

    (weight,) = normal([200], 0, ol.bfloat16)
    advance(whole := start(weight), weight, range(5))
    resumed = start(copy := weight.copy())
    for optimizer, saver in zip(resumed, whole, strict=True):
        optimizer.set_state_dict(saver.state_dict())
    advance(whole, weight, range(5, 9))
    advance(resumed, copy, range(5, 9))
    assert_identical(copy, weight)


@each_narrow
@pytest.mark.parametrize("saved", [32, 24, "whole"])
@pytest.mark.parametrize("loaded", [32, 24])
def test_masters_load_into_any_width_even_before_the_weights_do(dtype, saved, loaded):
    (weight,) = normal([500], 0, dtype)
    train(saver := SGD(0.01, [weight], master_bits=24 if saved == 24 else 32), [weight])
    state, expected = saver.state_dict(), masters_of(saver)
    if saved == "whole":
        state["state"]["0"] = {"step": 3, "master": expected}
    copy = np.zeros_like(weight)
    loader = SGD(0.01, [copy], master_bits=loaded)
    loader.set_state_dict(state)
    copy[:] = weight
    rounds = loaded == 24 and saved != 24
    tolerance = float(ml_dtypes.finfo(dtype).eps) / 256 if rounds else 0
    np.testing.assert_allclose(masters_of(loader), expected, tolerance)


@pytest.mark.parametrize("options", [{"multi_precision": False}, {}])
def test_masters_are_dropped_where_none_are_kept(options):
    (weight,) = normal([5], 0, ol.bfloat16)
    train(saver := Momentum(0.01, parameters=[weight]), [weight])
    other = weight.copy() if options else weight.astype(np.float32)
    loader = Momentum(0.01, parameters=[other], **options)
    loader.set_state_dict(saver.state_dict())
    assert list(loader.state_dict()["state"]["0"]) == ["step", "velocity"]
