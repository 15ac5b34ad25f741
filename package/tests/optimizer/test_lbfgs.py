"""LBFGS and its line search."""

import copy
import math
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer import LBFGS
from oarlock.optimizer._lbfgs.search import Trial, strong_wolfe
from tests.optimizer import recorded
from tests.optimizer.common import assert_identical, each_dtype

WOLFE = {"line_search_fn": "strong_wolfe"}
each_search = pytest.mark.parametrize("search", [{}, WOLFE], ids=["fixed", "wolfe"])


def closure_for(loss_of, *parameters):
    def closure():
        loss = loss_of(*parameters)
        loss.backward()
        return loss

    return closure


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def start(dtype=np.float64):
    return ol.Parameter(np.array(recorded.ROSENBROCK_START, dtype))


def bowl(*parameters):
    """A loss whose minimum is at 3."""
    return sum(((p.astype("float64") - 3) ** 2).sum() * (i + 1) for i, p in enumerate(parameters))


@pytest.mark.parametrize("name", recorded.LBFGS_CASES)
def test_it_follows_paddle(name):
    x = start()
    optimizer = LBFGS(parameters=[x], **recorded.LBFGS_CASES[name])
    for expected in recorded.recordings()[name]:
        optimizer.step(closure_for(rosenbrock, x))
        np.testing.assert_allclose(x.numpy(), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("size", [1, 3, 100])
def test_it_follows_bfgs_with_a_full_matrix(size):
    random = np.random.default_rng(0)
    basis, expected = random.normal(size=(30, 12)) / 5, random.normal(size=12)
    hessian, x, pairs = basis.T @ basis, ol.Parameter(expected.copy()), []
    optimizer = LBFGS(0.25, 1, history_size=size, parameters=[x])
    for _ in range(24):
        gradient, inverse = hessian @ expected, np.eye(12)
        s, y = pairs[-1] if pairs else (None, None)
        inverse *= s @ y / (y @ y) if pairs else min(1, 1 / np.abs(gradient).sum())
        for s, y in pairs[-size:]:
            left = np.eye(12) - np.outer(s, y) / (s @ y)
            inverse = left @ inverse @ left.T + np.outer(s, s) / (s @ y)
        move = -0.25 * inverse @ gradient
        expected = expected + move
        pairs.append((move, hessian @ move))
        optimizer.step(closure_for(lambda x: (x * (ol.to_tensor(hessian) * x).sum(1)).sum() / 2, x))
        np.testing.assert_allclose(x.numpy(), expected, rtol=0, atol=1e-12)


@each_search
@each_dtype
@pytest.mark.parametrize("size", [2, 100])
def test_four_iterations_a_resume_and_four_more_equal_eight(search, dtype, size, tmp_path):
    def made(x, count):
        optimizer = LBFGS(0.5, count, 999, history_size=size, parameters=[x], **search)
        return optimizer, closure_for(lambda x: rosenbrock(x.astype("float64")), x)

    whole, half = start(dtype), start(dtype)
    optimizer, closure = made(whole, 8)
    optimizer.step(closure)
    first, closure = made(half, 4)
    first.step(closure)
    assert not np.array_equal(half.numpy(), whole.numpy())
    ol.save(first.state_dict(), tmp_path / "state")
    half = ol.Parameter(half.numpy())
    second, closure = made(half, 4)
    second.set_state_dict(ol.load(tmp_path / "state"))
    second.step(closure)
    assert_identical([half.numpy(), second.state_dict()], [whole.numpy(), optimizer.state_dict()])


def named_run(order, state=None, shape=(2, 3), **options):
    weights = {"a": ol.Parameter(np.arange(6.0).reshape(shape)), "b": ol.Parameter(np.ones(2))}
    optimizer = LBFGS(0.1, 5, parameters={name: weights[name] for name in order}, **options)
    if state:
        optimizer.set_state_dict(state)
    closure = closure_for(lambda a, b: (a**4).sum() + bowl(b), *weights.values())
    optimizer.step(closure)
    return optimizer, closure, weights


def test_a_snapshot_follows_names_and_is_not_changed_by_steps():
    optimizer, closure, _ = named_run("ab")
    state = optimizer.state_dict()
    kept = copy.deepcopy(state)
    optimizer.step(closure)
    same, swapped = named_run("ab", state)[2], named_run("ba", state)[2]
    assert_identical(state, kept)
    for name in same:
        np.testing.assert_allclose(swapped[name].numpy(), same[name].numpy(), rtol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"shape": (3, 2)}, "must have shape"), ({"history_size": 1}, "history_size=1")],
)
def test_a_snapshot_that_does_not_fit_changes_nothing(options, message):
    optimizer = named_run("ab", **options)[0]
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match=message):
        optimizer.set_state_dict(named_run("ab")[0].state_dict() | {"learning_rate": 7.0})
    assert_identical(optimizer.state_dict(), before)


@pytest.mark.parametrize("first", [5.0, 50.0, 1e4])
def test_the_search_backs_away_from_where_the_loss_is_undefined(first):
    x = ol.Parameter(np.array([first]))
    optimizer = LBFGS(max_iter=100, max_eval=999, parameters=[x], **WOLFE)
    optimizer.step(closure_for(lambda x: (x - ol.log(x)).sum(), x))
    assert x.item() == pytest.approx(1, abs=1e-4)


def test_without_a_search_it_stays_at_the_last_finite_point():
    x = ol.Parameter(np.array([5.0]))
    optimizer = LBFGS(parameters=[x])
    with pytest.warns(RuntimeWarning, match="not finite"):
        optimizer.step(closure_for(lambda x: (x - ol.log(x)).sum(), x))
    assert (x.item(), optimizer.skipped_steps) == (pytest.approx(4.2), 1)


@pytest.mark.parametrize("size", [1e-3, 0.1, 1.0, 1e3])
@pytest.mark.parametrize(
    ("loss", "slope"),
    [
        (lambda t: -t / (t * t + 2), lambda t: (t * t - 2) / (t * t + 2) ** 2),
        (lambda t: (t - 30) ** 4, lambda t: 4 * (t - 30) ** 3),
        (lambda t: math.hypot(t - 0.01, 1e-3), lambda t: (t - 0.01) / math.hypot(t - 0.01, 1e-3)),
    ],
)
def test_the_search_meets_the_strong_wolfe_conditions(loss, slope, size):
    def attempt(t):
        return Trial(t, loss(t), slope(t), None)

    found = strong_wolfe(attempt, attempt(0.0), size, 0.0).size
    assert loss(found) <= loss(0) + 1e-4 * found * slope(0)
    assert abs(slope(found)) <= 0.9 * abs(slope(0))


@each_search
@each_dtype
def test_any_type_and_layout_is_updated_in_place(search, dtype):
    base = np.zeros((3, 4), dtype)
    arrays = [base[:, ::2], np.ones((2, 3), dtype, order="F"), np.ones((), dtype), np.ones(0)]
    parameters = [ol.Parameter(array) for array in arrays]
    LBFGS(parameters=parameters, **search).step(closure_for(bowl, *parameters))
    for array in arrays:
        np.testing.assert_allclose(array.astype(float), 3, atol=1e-4)
    assert not base[:, 1::2].any()


def test_16_bit_weights_keep_small_moves_and_follow_an_outside_write():
    x = ol.Parameter(np.ones(1, ol.bfloat16))
    optimizer, closure = LBFGS(1e-3, 1, parameters=[x]), closure_for(lambda x: x.sum(), x)
    for _ in range(100):
        optimizer.step(closure)
    assert x.item() == pytest.approx(0.8984, abs=1e-4)
    x.set_value([5.0])
    optimizer.step(closure)
    assert x.item() == 5


def test_a_frozen_parameter_stops_moving_and_decaying():
    a, b = ol.Parameter(np.zeros(2)), ol.Parameter(np.ones(2))
    optimizer = LBFGS(0.1, 3, parameters=[a, b], weight_decay=0.5)
    optimizer.step(closure_for(bowl, a, b))
    before, b.stop_gradient = (a.numpy(), b.numpy()), True
    optimizer.step(closure_for(bowl, a, b))
    assert (a.numpy() != before[0]).all()
    assert_identical(b.numpy(), before[1])


@each_search
@pytest.mark.parametrize(("decay", "best"), [(2.0, 1.5), (ol.regularizer.L1Decay(2.0), 2.0)])
def test_it_minimizes_the_loss_with_its_penalty(search, decay, best):
    x = ol.Parameter(np.full(2, 3.0))
    optimizer = LBFGS(parameters=[x], weight_decay=decay, **search)
    assert optimizer.step(closure_for(bowl, x)).item() == 0
    np.testing.assert_allclose(x.numpy(), best)


def test_it_takes_sparse_gradients():
    table = ol.nn.Embedding(4, 2, sparse=True)
    before = table.weight.numpy()
    closure = closure_for(lambda: bowl(table(ol.to_tensor([1, 1, 2]))))
    LBFGS(parameters=table.parameters(), **WOLFE).step(closure)
    before[1:3] = 3
    np.testing.assert_allclose(table.weight.numpy(), before, rtol=1e-5)


def test_a_closure_that_raises_leaves_the_last_accepted_point():
    x, calls = start(), iter(range(1))
    optimizer = LBFGS(parameters=[x], **WOLFE)
    with pytest.raises(StopIteration):
        optimizer.step(closure_for(lambda x: rosenbrock(x) + next(calls), x))
    assert x.tolist() == list(recorded.ROSENBROCK_START)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: LBFGS(parameters=[x], line_search_fn="wolfe"), ValueError, "strong_wolfe"),
        (lambda x: LBFGS(parameters=[x], history_size=0), ValueError, "history_size"),
        (lambda x: LBFGS(), ValueError, "parameters"),
        (lambda x: LBFGS(parameters=[x], grad_clip=ol.nn.ClipGradByNorm(1)), ValueError, "clip"),
        (lambda x: LBFGS(parameters=[{"params": x, "learning_rate": 2}]), ValueError, "one rate"),
        (lambda x: LBFGS(parameters=[x]).minimize(x.sum()), TypeError, "closure"),
        (lambda x: LBFGS(parameters=[x]).step(x.sum()), TypeError, "function"),
        (lambda x: LBFGS(parameters=[x]).step(x.sum), ValueError, "backward"),
        (lambda x: LBFGS(parameters=[x]).step(x.sum().backward), TypeError, "return the loss"),
    ],
)
def test_misuse_is_refused(call, error, message):
    x = start()
    with pytest.raises(error, match=message):
        call(x)
    assert x.tolist() == list(recorded.ROSENBROCK_START)


@each_search
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("scale", [1e-6, 1e-9, 1e-14])
@pytest.mark.parametrize("first", [0.0, 100.0])
def test_a_tiny_loss_is_minimized_in_one_step(search, dtype, scale, first):
    x = ol.Parameter(np.array([first], dtype))
    LBFGS(parameters=[x], **search).step(closure_for(lambda x: scale * bowl(x), x))
    assert x.item() == pytest.approx(3, abs=1e-4)


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e-12, 0), (1e-6, 1)])
def test_so_is_a_tiny_rosenbrock_function(scale, offset):
    x = ol.Parameter(np.array([-1.2, 1.0]))
    optimizer = LBFGS(max_iter=200, parameters=[x], **WOLFE)
    optimizer.step(closure_for(lambda x: scale * rosenbrock(x) + offset, x))
    np.testing.assert_allclose(x.numpy(), 1, atol=1e-2)


def test_it_forgets_a_curvature_that_leads_nowhere():
    x = ol.Parameter(np.array([1.0, 2.0]))
    optimizer = LBFGS(max_iter=50, parameters=[x], **WOLFE)
    optimizer.step(closure_for(lambda x: 1e15 * (x * x).sum(), x))
    for _ in range(2):
        optimizer.step(closure_for(bowl, x))
    np.testing.assert_allclose(x.numpy(), 3, atol=1e-6)


def test_a_move_that_float16_cannot_hold_is_not_made():
    x = ol.Parameter(np.array([60000], np.float16))
    with pytest.warns(RuntimeWarning, match="not finite"):
        LBFGS(1e4, 1, parameters=[x]).step(closure_for(lambda x: -x.astype("float32").sum(), x))
    assert x.item() == 60000


def test_the_guide_says_that_the_threads_of_blas_decide_its_last_bits():
    guide = (Path(__file__).parents[3] / "docs/guides/checkpoints.md").read_text("utf-8")
    exception = next(part for part in guide.split("\n\n") if "BLAS" in part)
    assert all(word in exception for word in ("LBFGS", "Muon", "OMP_NUM_THREADS"))


@each_search
def test_a_loss_with_an_offset_does_not_throw_it_out_of_a_good_start(search):
    def loss_of(x):
        return 100 + ol.log(ol.exp(x[1] - 1) + ol.exp(1 - x[1])) + 1e-8 * (x[0] - 1e5) ** 2

    x = ol.Parameter(np.array([1e5, 1.3]))
    LBFGS(parameters=[x], **search).step(closure_for(loss_of, x))
    assert x.tolist() == [1e5, pytest.approx(1, abs=1e-3)]
