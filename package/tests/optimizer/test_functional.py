import numpy as np
import pytest

import oarlock as ol
from oarlock._dtypes import COMPUTE
from oarlock.optimizer.functional import adam_, adamw_
from tests.optimizer.common import assert_identical, each_dtype, gradients_for, normal, trained

both = pytest.mark.parametrize(
    ("function", "cls"), [(adam_, ol.optimizer.Adam), (adamw_, ol.optimizer.AdamW)]
)


def zeros(weight, names=("moment1", "moment2"), dtype=None):
    return {name: np.zeros(weight.shape, dtype or COMPUTE[weight.dtype]) for name in names}


def run(function, weight, state, arrange=lambda gradient: gradient, **options):
    for step in range(3):
        gradient = arrange(gradients_for([weight], step)[0])
        function(weight, gradient, step=step + 1, learning_rate=0.01, **state, **options)
    return weight


@pytest.mark.parametrize("decoupled", [False, True])
def test_steps_follow_the_papers(decoupled):
    (weight,) = normal([5], 0, np.float64)
    expected, m, v, peak = weight.copy(), 0, 0, 0
    for t in 1, 2, 3:
        g = gradients_for([weight], t - 1)[0] + (0 if decoupled else 0.3 * expected)
        m, v = 0.8 * m + 0.2 * g, 0.5 * v + 0.5 * g * g
        peak = np.maximum(peak, v)
        expected *= 1 - 0.01 * 0.3 * decoupled
        expected -= 0.01 * m / (1 - 0.8**t) / (np.sqrt(peak / (1 - 0.5**t)) + 0.1)
    state = zeros(weight, ["moment1", "moment2", "moment2_max"])
    options = {"beta1": 0.8, "beta2": 0.5, "epsilon": 0.1, "weight_decay": 0.3}
    run(adamw_ if decoupled else adam_, weight, state, **options)
    np.testing.assert_allclose([weight, *state.values()], [expected, m, v, peak], rtol=1e-13)


@both
@each_dtype
@pytest.mark.parametrize("shape", [(), (0, 3), (7, 5), (100_003,)], ids=str)
def test_the_result_is_that_of_the_class(function, cls, dtype, shape):
    (weight,) = normal([shape], 0, dtype)
    state = zeros(weight) | ({"master": weight.astype("f")} if dtype.itemsize == 2 else {})
    assert_identical(run(function, weight, state), trained(cls, normal([shape], 0, dtype))[0])


LAYOUTS = {
    "dense": np.array,
    "transposed": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=1)[:, ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "unaligned": lambda a: np.frombuffer(bytearray(b"." + a.tobytes()), a.dtype, -1, 1).reshape(
        a.shape
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("which", ["param", "grad", "moment2", "all"])
@pytest.mark.parametrize("dtype", [ol.float32, ol.bfloat16], ids=str)
def test_any_layout_is_updated_in_place_with_the_same_noise(layout, which, dtype):
    def arranged(name, array):
        return LAYOUTS[layout](array) if which in (name, "all") else array

    weight = arranged("param", normal([(4, 6)], 0, dtype)[0])
    state = {name: arranged(name, array) for name, array in zeros(weight, dtype=dtype).items()}
    run(adamw_, weight, state, lambda gradient: arranged("grad", gradient))
    options = {"multi_precision": False, "use_lowprecision_moment": dtype == ol.bfloat16}
    assert_identical(weight, trained(ol.optimizer.AdamW, normal([(4, 6)], 0, dtype), **options)[0])


def test_moments_may_be_interleaved_in_one_array():
    (weight,), packed = normal([5], 0), np.zeros((5, 2), np.float32)
    run(adam_, weight, {"moment1": packed[:, 0], "moment2": packed[:, 1]})
    assert_identical(weight, trained(ol.optimizer.Adam, normal([5], 0))[0])


@pytest.mark.parametrize(
    "grad",
    [[2, 0, -1], np.array([2, 0, -1]), ol.to_tensor([2.0, 0, -1]), ol.SparseRows([2, 0], [-1, 2])],
    ids=["list", "integers", "tensor", "sparse"],
)
def test_a_gradient_may_come_in_any_form(grad):
    weight = ol.Parameter([0.0, 0.0, 0.0])
    state = {name: ol.zeros([3]) for name in ("moment1", "moment2")}
    adam_(weight, grad, step=np.int32(1), learning_rate=np.float32(0.5), **state)
    np.testing.assert_allclose(weight.numpy(), [-0.5, 0, 0.5], rtol=1e-6)
    np.testing.assert_allclose(state["moment1"].numpy(), [0.2, 0, -0.1], rtol=1e-6)


def test_a_gradient_that_overlaps_the_weights_is_read_first():
    buffer = np.array([1.0, -0.25] * 20)
    expected = buffer[1:] - 2 * np.sign(buffer[:-1])
    adam_(buffer[1:], buffer[:-1], step=1, learning_rate=2, epsilon=0, **zeros(buffer[1:]))
    np.testing.assert_allclose(buffer[1:], expected, rtol=1e-14)


def test_backward_refuses_a_weight_that_was_updated_since():
    weight = ol.Parameter([1.0])
    loss = (weight * weight).sum()
    adam_(weight, [1.0], step=1, **zeros(weight.numpy()))
    with pytest.raises(RuntimeError, match="was overwritten"):
        loss.backward()


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a: {"param": [1.0] * 4}, TypeError, "param is updated in place"),
        (lambda a: {"moment1": None}, TypeError, "moment1 is updated in place"),
        (lambda a: {"param": np.ones(4, int)}, TypeError, "param must be float64"),
        (lambda a: {"moment2": np.ones(4, "e")}, TypeError, "moment2 must be float32 or bfloat16"),
        (lambda a: {"master": np.ones(4, "f")}, TypeError, "param 16-bit"),
        (lambda a: {"grad": None}, TypeError, "grad must hold real numbers"),
        (lambda a: {"grad": np.ones(3, "f")}, ValueError, r"grad has shape \[3\]"),
        (lambda a: {"moment2_max": np.ones((2, 2), "f")}, ValueError, "moment2_max has shape"),
        (lambda a: {"moment1": read_only(np.ones(4, "f"))}, ValueError, "moment1 is read-only"),
        (lambda a: {"moment2": a["moment1"]}, ValueError, "overlaps"),
        (lambda a: {"moment2": a["param"][::-1]}, ValueError, "overlaps"),
        (
            lambda a: {"moment1": np.lib.stride_tricks.as_strided(a["moment1"], strides=[0])},
            ValueError,
            "share memory",
        ),
        (lambda a: {"step": 0}, ValueError, "step must be at least 1"),
        (lambda a: {"step": 2**63}, ValueError, "step must be below"),
        (lambda a: {"step": 1.5}, TypeError, "step must be an integer"),
        (lambda a: {"beta2": 1}, ValueError, "beta2"),
        (lambda a: {"learning_rate": np.nan}, ValueError, "learning_rate"),
        (lambda a: {"weight_decay": -1}, ValueError, "weight_decay"),
    ],
)
@pytest.mark.parametrize("function", [adam_, adamw_])
def test_a_refused_call_changes_nothing(function, change, error, message):
    arrays = {name: np.ones(4, "f") for name in ("param", "grad", "moment1", "moment2")}
    with pytest.raises(error, match=message):
        function(**{"step": 1} | arrays | change(arrays))
    assert all((array == 1).all() for array in arrays.values())
