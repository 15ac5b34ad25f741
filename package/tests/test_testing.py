import numpy as np
import pytest

import oarlock as ol
from oarlock.testing import check_grad, check_output
from tests.ops.cases import FLOATS


def factors(dtype):
    draws = np.random.default_rng(0)
    return {
        "x": draws.normal(size=(20, 5)).astype(dtype),
        "y": draws.normal(size=(5, 21)).astype(dtype),
    }


def product(x, y):
    return ol.matmul(x, y).numpy()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("where", ["everywhere", "in one element"])
def test_a_gradient_that_is_5_percent_wrong_fails(dtype, where):
    def gradient(g, x, y, factor=1.05):
        dy = product(x.T, g).astype(float)
        dy.flat[slice(None) if where == "everywhere" else np.abs(dy).argmax()] *= factor
        return product(g, y.T), dy

    check_grad(product, factors(dtype), gradient=lambda g, x, y: gradient(g, x, y, 1))
    with pytest.raises(AssertionError, match="gradient of input 'y'"):
        check_grad(product, factors(dtype), gradient=gradient)
    check_grad(product, factors(dtype), gradient=gradient, no_grad_set={"y"})
    check_grad(product, factors(dtype), gradient=gradient, max_relative_error=0.06)


@pytest.mark.parametrize("dtype", FLOATS)
def test_autograd_that_is_5_percent_wrong_fails(dtype):
    with pytest.raises(AssertionError, match=r"relative error of 0\.0[45]"):
        check_grad(lambda x: x * 0.95 + x.detach() * 0.05, [factors(dtype)["x"]])


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_output_that_is_5_percent_wrong_fails(dtype):
    with pytest.raises(AssertionError, match="the output is"):
        check_output(ol.matmul, factors(dtype), lambda x, y: 1.05 * x @ y)


@pytest.mark.parametrize(
    "wrong", [lambda g: None, lambda g: g * np.nan, lambda g: g.T, lambda g: g[:1], np.ones_like]
)
def test_missing_nan_misplaced_and_unweighted_gradients_fail(wrong):
    with pytest.raises(AssertionError):
        check_grad(np.copy, [np.ones((3, 3))], gradient=lambda g, x: wrong(g))


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_the_check_is_as_strict_at_any_scale(scale):
    x = np.array([1.0, 2.0]) * scale
    check_grad(np.log, [x], gradient=lambda g, x: g / x)
    with pytest.raises(AssertionError):
        check_grad(np.log, [x], gradient=lambda g, x: 1.0001 * g / x)


def test_a_gradient_that_is_zero_passes():
    check_grad(lambda x: ol.nn.functional.softmax(x).sum(), [factors("float32")["x"]])


def test_every_element_of_a_large_input_is_checked():
    def gradient(g, x):
        g[4321] *= 1.01
        return g

    check_grad(np.copy, [np.ones(5000)], gradient=lambda g, x: g)
    with pytest.raises(AssertionError, match=r"\[225::2048\]"):
        check_grad(np.copy, [np.ones(5000)], gradient=gradient)


def test_the_step_can_be_chosen():
    with pytest.raises(AssertionError, match="is 3, not 4"):
        check_grad(lambda x: x**3, [np.array(1.0)], numeric_grad_delta=1)


def test_a_check_leaves_other_tensors_alone():
    layer = ol.nn.Linear(5, 2)
    check_grad(layer, [factors("float32")["x"]])
    assert layer.weight.grad is None


@pytest.mark.parametrize(
    ("function", "inputs", "options", "message"),
    [
        (ol.exp, np.ones(2), {}, "put a single one in a list"),
        (ol.exp, [np.ones(2)], {"no_grad_set": ["x"]}, "no_grad_set holds"),
        (ol.exp, [np.ones(2)], {"no_grad_set": [0]}, "no gradient to check"),
        (ol.log, [-np.ones(2)], {}, "not finite"),
        (np.exp, [np.ones(2)], {}, "pass gradient="),
        (lambda x: x.cast("float16"), [np.ones(2)], {}, "must return float64"),
    ],
)
def test_a_check_that_would_mean_nothing_is_refused(function, inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_grad(function, inputs, **options)


def test_large_integers_are_compared_exactly():
    x = np.array([2**60])
    assert check_output(lambda x: x + 1, [x], x + 1) == 0
    with pytest.raises(AssertionError, match=f"not {2**60}"):
        check_output(lambda x: x + 1, [x], x)
