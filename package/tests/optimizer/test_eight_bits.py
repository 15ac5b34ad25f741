"""Moments in 8 bits: what they take, how close they stay, and what they survive."""

import copy
import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oarlock as ol
from benchmarks import accuracy
from oarlock.optimizer import Adagrad, Adam, AdamW, Momentum, Optimizer, RMSProp, Slot
from tests.optimizer.common import assert_identical, each_optimizer, normal, train
from tests.optimizer.staged import STAGED

SMALLEST = {"moment_bits": 8, "master_bits": 24}


class Keep(Optimizer):
    """Stores each gradient, to show what storage alone does to it."""

    slots = (Slot("kept"),)

    @staticmethod
    def rule(param, grad, state, coefficients):
        return param, (grad,)


def stored(values, steps=1):
    """Return what each of some steps makes of the same values."""
    weight = np.zeros(np.shape(values), np.float32)
    optimizer, results = Keep(0.0, [weight], moment_bits=8), []
    for _ in range(steps):
        optimizer.apply_gradients([(weight, np.float32(values))])
        results.append(optimizer.state_of(weight)["kept"])
    return np.array(results, np.float64)


def spacing(octaves, signed):
    """Return the widest relative gap between 127 or 255 levels that span some powers of two."""
    needed = 2.0 ** np.ceil(np.log2((octaves + 0.2) / (124 if signed else 252)))
    return np.clip(needed, 2.0**-7, 0.25)


def bytes_per_weight(optimizer, size):
    (state,) = optimizer.state_dict(copy=False)["state"].values()
    return sum(getattr(value, "nbytes", 0) for value in state.values()) / size


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (ol.float32, {"moment_bits": 8}, 2 + 8 / 256),
        (ol.bfloat16, {}, 10),
        (ol.bfloat16, SMALLEST, 3 + 8 / 256),
    ],
)
def test_adamws_state_takes_so_many_bytes_and_no_step_or_save_takes_more(
    dtype, options, expected, tmp_path
):
    def step_and_save():
        optimizer = AdamW(parameters=[weight], **options)
        optimizer.apply_gradients([(weight, gradient)])
        ol.save(optimizer.state_dict(copy=False), tmp_path / "state")
        return optimizer

    weight, gradient = np.ones((2, 4096, 4096), dtype)  # a save holds 1 MB for each thread
    step_and_save()  # which compiles
    tracemalloc.start()
    optimizer = step_and_save()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert bytes_per_weight(optimizer, weight.size) == expected
    assert peak / weight.size < expected + 0.25


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.integers(1, 600),
    st.floats(0, 30),
    st.floats(-90, 90),
    st.booleans(),
    st.integers(0, 2**32 - 1),
)
def test_a_stored_number_is_within_the_spacing_that_its_blocks_range_allows(
    size, octaves, exponent, signed, seed
):
    random = np.random.default_rng(seed)
    values = 2.0 ** (exponent + octaves * random.random(size)) * (random.random(size) < 0.9)
    values = np.float32(values * (random.choice([-1, 1], size) if signed else 1))
    (result,) = stored(values)
    assert (abs(result - values) <= spacing(octaves, signed) * abs(values)).all()


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("octaves", [1, 12, 30])
def test_storage_is_unbiased_in_every_element(signed, octaves):
    random, steps = np.random.default_rng(0), 2000
    values = np.float32(2.0 ** (octaves * random.random(300)))
    values *= random.choice([-1, 1], 300) if signed else 1
    results = stored(values, steps)
    gaps = spacing(octaves, signed) * 2.0 ** np.floor(np.log2(abs(values)))
    scores = (results.mean(0) - values) / (gaps / 2 / np.sqrt(steps))
    assert abs(scores).max() < 4.5
    assert abs(scores.mean()) < 4.5 / np.sqrt(300)


def test_beyond_a_blocks_range_a_momentum_is_dropped_and_a_divisor_is_raised():
    (signed,) = stored([-(2.0**40), 2.0**9, -(2.0**8), 0.0])
    assert signed.tolist() == [-(2.0**40), 2.0**9, 0, 0]
    (unsigned,) = stored([2.0**40, 2.0**-23, 2.0**-60, 0.0, 1e-40])
    assert unsigned.tolist() == [2.0**40, 2.0**-23, 1.5 * 2.0**-24, 0, 0]


def test_a_moment_decays_by_far_less_than_its_spacing():
    weight = np.zeros(8192, np.float32)
    gradient = np.float32(np.geomspace(1e-3, 1e3, 256)[np.arange(8192) % 256])
    optimizer = Adam(parameters=[weight], moment_bits=8)
    for step in range(501):
        optimizer.apply_gradients([(weight, gradient * (step == 0))])
    shares = optimizer.state_of(weight)["moment2"] / (0.001 * gradient.astype(float) ** 2)
    assert abs(shares.mean() - 0.999**500) < 4.5 * shares.std() / np.sqrt(len(shares))


@pytest.mark.parametrize("scales", accuracy.SPREADS)
def test_the_error_of_a_long_run_is_as_recorded_and_under_half_that_of_bitsandbytes(scales):
    recorded = json.loads(accuracy.RESULTS.read_text())["errors"]
    exact, coded = (accuracy.ours(accuracy.SPREADS[scales], moment_bits=bits) for bits in (32, 8))
    error = accuracy.error(coded, exact)
    assert error < recorded["bitsandbytes"][scales] / 2
    assert error == pytest.approx(recorded["float32, moment_bits=8"][scales], rel=0.05)


def largest_moves(make, gradients):
    weight = np.zeros(gradients.shape[1:], np.float32)
    optimizer, largest = make(weight), 0.0
    for gradient in gradients:
        before = weight.copy()
        optimizer.apply_gradients([(weight, gradient)])
        largest = max(largest, abs(weight - before).flat[1:].max())
    return largest


def assert_no_explosion(cls, gradients, fewer=8, **options):
    exact, coded = (
        largest_moves(lambda w: cls(0.01, parameters=[w], moment_bits=bits, **options), gradients)  # noqa: B023
        for bits in (32, fewer)
    )
    assert coded <= 2 * exact


@each_optimizer
@pytest.mark.parametrize("outlier", [1e2, 1e7, 1e15])
def test_no_step_explodes_beside_an_outlier(cls, outlier):
    gradients = np.float32(1e-3 * np.random.default_rng(0).standard_normal((150, 16, 16)))
    gradients[10::40, 0, 0] = outlier
    assert_no_explosion(cls, gradients)


@pytest.mark.parametrize("noise", [0.3, 0.05])
@pytest.mark.parametrize("bits", [16, 8])
def test_nor_does_one_of_centered_rmsprop_whose_variance_is_a_small_difference(noise, bits):
    random = np.random.default_rng(0)
    gradients = np.geomspace(1, 1e3, 256) * (1 + noise * random.standard_normal((300, 256)))
    assert_no_explosion(RMSProp, np.float32(gradients), bits, centered=True)


def run(cls, shapes, dtype=ol.float32, steps=range(12), **options):
    weights = normal(shapes, 0, dtype)
    optimizer = cls(0.01, parameters=weights, **options)
    train(optimizer, weights, steps)
    return optimizer, weights


@each_optimizer
def test_every_optimizer_stays_close_and_resumes_exactly(cls):
    shapes = [(30, 20), (3, 4)]
    start, (_, exact) = normal(shapes, 0, ol.float32), run(cls, shapes)
    optimizer, weights = run(cls, shapes, steps=range(6), moment_bits=8)
    copies = copy.deepcopy(weights)
    resumed = cls(0.01, parameters=copies, moment_bits=8)
    resumed.set_state_dict(optimizer.state_dict())
    train(optimizer, weights, range(6, 12))
    train(resumed, copies, range(6, 12))
    assert_identical(copies, weights)
    assert accuracy.error(weights[0] - start[0], exact[0] - start[0]) < 0.15


@pytest.mark.parametrize("cls", STAGED, ids=lambda cls: cls.__name__)
def test_so_does_a_users_with_any_stages(cls):
    (start,), (_, (exact,)) = normal([(2, 9, 70)], 0, ol.float32), run(cls, [(2, 9, 70)])
    _, (coded,) = run(cls, [(2, 9, 70)], moment_bits=8)
    assert accuracy.error(coded - start, exact - start) < 0.15


@pytest.mark.parametrize("lazy_mode", [False, True])
def test_the_result_is_the_same_for_any_thread_count_and_any_layout(lazy_mode):
    def result(threads, place):
        (start,) = normal([(333, 301)], 0, ol.bfloat16)
        weight = place(start)
        optimizer = AdamW(0.01, parameters=[weight], lazy_mode=lazy_mode, **SMALLEST)
        before = ol.get_num_threads()
        ol.set_num_threads(threads)
        try:
            train(optimizer, [weight], range(3))
        finally:
            ol.set_num_threads(before)
        return np.ascontiguousarray(weight), optimizer.state_dict()["state"]

    expected = result(1, np.copy)
    assert_identical(result(3, np.copy), expected)
    assert_identical(result(3, np.asfortranarray), expected)
    assert_identical(result(2, lambda start: np.repeat(start, 2, 1)[:, ::2]), expected)


@pytest.mark.parametrize("width", [2, 5, 300])
def test_a_lazy_step_is_the_dense_one_on_its_rows_and_leaves_the_others_bit_for_bit(width):
    rows, (gradient,) = [1, 7, 8, 99], normal([(100, width)], 5, ol.float32)
    optimizer, (weight,) = run(Adam, [(100, width)], moment_bits=8, lazy_mode=True)
    twin, (dense,) = run(Adam, [(100, width)], moment_bits=8, lazy_mode=True)
    expected = optimizer.state_dict()["state"]["0"] | {"weight": weight.copy()}
    optimizer.apply_gradients([(weight, ol.SparseRows(rows, gradient[rows]))])
    twin.apply_gradients([(dense, gradient)])
    for name, value in (twin.state_dict()["state"]["0"] | {"weight": dense}).items():
        if name == "step":
            expected[name] = value
        else:
            expected[name][rows] = value[rows]
    assert_identical(optimizer.state_dict()["state"]["0"] | {"weight": weight}, expected)


SETTINGS = [{}, {"moment_bits": 16}, {"moment_bits": 8}, {"moment_bits": 8, "lazy_mode": True}]


@pytest.mark.filterwarnings("ignore:the optimizer keeps its own settings")
@pytest.mark.parametrize("saver", SETTINGS, ids=str)
@pytest.mark.parametrize("loader", SETTINGS, ids=str)
def test_a_checkpoint_loads_into_any_other_setting(saver, loader, tmp_path):
    optimizer, (weight,) = run(Adam, [(7, 90)], **saver)
    ol.save(optimizer.state_dict(), tmp_path / "state")
    resumed = Adam(0.01, parameters=[weight], amsgrad=True, **loader)
    resumed.set_state_dict(ol.load(tmp_path / "state"))
    is_exact = saver == loader or "moment_bits" not in loader
    for name, source in (("moment1",) * 2, ("moment2",) * 2, ("moment2_max", "moment2")):
        expected = optimizer.state_of(weight)[source]
        tolerance = 0 if is_exact else 2.0**-8 if loader["moment_bits"] == 16 else 0.13
        np.testing.assert_allclose(resumed.state_of(weight)[name], expected, tolerance)


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda state: state.pop("moment1_scales"), ValueError, "must be given together"),
        (lambda state: state.update(moment1_scales=np.int32([0])), ValueError, "must have shape"),
        (lambda state: state.update(moment1_codes=np.zeros(600)), TypeError, "must be int8"),
        (lambda state: state.update(moment2=np.full(600, np.inf)), ValueError, "not finite"),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(edit, error, message):
    optimizer, _ = run(Adam, [(600,)], moment_bits=8)
    before, damaged = optimizer.state_dict(), optimizer.state_dict()
    edit(damaged["state"]["0"])
    with pytest.raises(error, match=message):
        optimizer.set_state_dict(damaged)
    assert_identical(optimizer.state_dict(), before)


def test_a_slot_is_read_as_a_copy_and_encoded_on_assignment():
    optimizer, (weight,) = run(Momentum, [(600,)], moment_bits=8)
    state = optimizer.state_of(weight)
    values = state["velocity"]
    with pytest.raises(ValueError, match="read-only"):
        values[0] = 1
    state["velocity"] = values
    assert_identical(state["velocity"], values)
    state["velocity"], weight[:] = 2, 0
    optimizer.apply_gradients([(weight, np.zeros(600))])
    np.testing.assert_allclose(weight, -0.01 * 0.9 * 2, 1e-6)


def test_rows_keep_their_moments_in_a_new_parameter_and_fresh_ones_start_at_the_initial_value():
    optimizer, (weight,) = run(Adagrad, [(6, 50)], moment_bits=8, initial_accumulator_value=4.0)
    before, grown = optimizer.state_of(weight)["moment"], np.zeros((3, 50), np.float32)
    optimizer.replace_parameter(weight, grown, rows=[4, -1, 0])
    expected = [before[4], np.full(50, 4.0), before[0]]
    np.testing.assert_allclose(optimizer.state_of(grown)["moment"], expected, 2.0**-6)


@pytest.mark.parametrize("dtype", [ol.float32, ol.float64], ids=str)
def test_an_element_that_is_not_finite_keeps_its_weight_and_harms_no_neighbour(dtype):
    weight = np.ones(4, dtype)
    optimizer = Adam(0.5, parameters=[weight], moment_bits=8)
    with pytest.warns(RuntimeWarning, match="not finite"):
        optimizer.apply_gradients([(weight, [np.nan, 1e21, 1.0, -1.0])])
    np.testing.assert_allclose(weight, [1, 1, 0.5, 1.5], 1e-6)
    np.testing.assert_allclose(optimizer.state_of(weight)["moment2"], [0, 0, 1e-3, 1e-3], 2.0**-7)


@pytest.mark.parametrize("shape", [(), (0,), (0, 3)])
def test_a_single_number_and_no_numbers_work(shape):
    weight = np.ones(shape, ol.bfloat16)
    optimizer = Adam(0.5, parameters=[weight], **SMALLEST)
    optimizer.apply_gradients([(weight, np.ones(shape))])
    optimizer.set_state_dict(optimizer.state_dict())
    assert (weight == 0.5).all()
    assert optimizer.state_of(weight)["moment1"].shape == shape


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"moment_bits": 4}, "must be 32 or 16 or 8"),
        ({"master_bits": 16}, "must be 32 or 24"),
        ({"master_bits": 24, "multi_precision": False}, "multi_precision=True"),
        ({"moment_bits": 8, "use_lowprecision_moment": True}, "only one of them"),
        ({"ema_decay": 1.0}, "below 1"),
        ({"ema_decay": 0.9, "lazy_mode": True}, "lazy_mode cannot apply"),
    ],
)
def test_options_that_cannot_be_obeyed_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Adam(parameters=[np.ones(2)], **options)
    with pytest.raises(ValueError, match=message):
        Adam(parameters=[{"params": [np.ones(2)], **options}])


def test_a_group_has_its_own_bits():
    weights = normal([(4,)] * 3, 0, ol.float32)
    own = [{}, {"moment_bits": 32}, {"use_lowprecision_moment": True}]
    groups = [{"params": [weight], **each} for weight, each in zip(weights, own, strict=True)]
    optimizer = Momentum(0.1, parameters=groups, moment_bits=8)
    train(optimizer, weights)
    states = optimizer.state_dict()["state"].values()
    assert [list(state.values())[1].dtype for state in states] == [np.int8, ol.float32, ol.bfloat16]
