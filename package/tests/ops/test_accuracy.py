"""Our own exp, log and tanh, against NumPy's in a wider type."""

import numpy as np
import pytest

import oarlock as ol

each_function = pytest.mark.parametrize("name", ["exp", "log", "tanh"])
each_type = pytest.mark.parametrize("dtype", [ol.float32, ol.float64], ids=str)
COUNT = 200_000


def arguments(dtype):
    """Return numbers of every size, and more where the functions change fastest."""
    random, reach = np.random.default_rng(0), np.log(np.finfo(dtype).max) * 1.2
    every_size = np.frombuffer(random.bytes(COUNT * dtype.itemsize), dtype)
    spans = [(-reach, reach), (-2, 2), (0.5, 0.75), (0.999, 1.001)]
    near = [random.uniform(*span, COUNT).astype(dtype) for span in spans]
    return np.concatenate([every_size[np.isfinite(every_size)], *near])


@each_function
@each_type
@np.errstate(all="ignore")
def test_the_error_is_under_two_units_in_the_last_place(name, dtype):
    x = arguments(dtype)
    exact = getattr(np, name)(x.astype(np.float64 if dtype == ol.float32 else np.longdouble))
    found, rounded = getattr(ol, name)(x).numpy(), exact.astype(dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    assert (abs(found - exact) / np.spacing(abs(rounded)))[finite].max() < 2


@each_function
@pytest.mark.parametrize("dtype", [ol.float32, ol.float64, ol.float16, ol.bfloat16], ids=str)
@np.errstate(all="ignore")
def test_special_values_are_numpys(name, dtype):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan] * 7)
    found, expected = getattr(ol, name)(x.astype(dtype)).numpy().astype(float), getattr(np, name)(x)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))


@each_type
@pytest.mark.parametrize("exponent", [2, 1, 0.5, -1, 0, 3, -2.5])
@np.errstate(all="ignore")
def test_powers_are_numpys(dtype, exponent):
    x = np.array([-2.5, 0, 1e-3, 1, 7, np.inf, np.nan] * 5, dtype)
    expected = x.astype(np.longdouble) ** exponent
    np.testing.assert_allclose(ol.to_tensor(x) ** exponent, expected, rtol=np.finfo(dtype).eps)


@each_type
@np.errstate(all="ignore")
def test_a_power_of_two_tensors_has_every_special_case_of_cs(dtype):
    sizes = [0, 1e-40, 0.3, 0.5, 1, 2, 3, 7.5, 2**23 + 1, 2**24, 2**24 - 1, 1e30, np.inf, np.nan]
    x, y = np.meshgrid(*[np.array([*sizes, *np.negative(sizes)], dtype)] * 2)
    expected = np.power(x.astype(np.longdouble), y.astype(np.longdouble)).astype(dtype)
    found = (ol.to_tensor(x) ** y).numpy()
    np.testing.assert_allclose(found, expected, rtol=np.finfo(dtype).eps)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


@each_type
@pytest.mark.parametrize("width", [3, 100, 1500])
def test_softmax_masks_minus_infinity_and_keeps_nan_to_its_row(dtype, width):
    x = np.zeros((4, width), dtype)
    x[0, 1:], x[1, -1], x[2, 0], x[3] = -np.inf, np.nan, -np.nan, -1e30
    y = ol.nn.functional.softmax(x).numpy()
    assert y[0].tolist() == [1] + [0] * (width - 1)
    assert np.isnan(y[1:3]).all()
    assert y[3] == pytest.approx(1 / width)
