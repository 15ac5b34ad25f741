"""Arrays large enough to be shared among threads give what their rows give one by one."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.nn import functional

OPERATIONS = {
    "sqrt": ol.sqrt,
    "tanh": ol.tanh,
    "sigmoid": functional.sigmoid,
    "softmax": functional.softmax,
    "softmax across rows": lambda x: functional.softmax(x, 1),
    "cross_entropy": lambda x: functional.cross_entropy(
        x, np.ones(x.shape[:-1], int), reduction="none"
    ),
}


def differentiated(operation, array):
    x = ol.Parameter(array)
    result = operation(x)
    (result * result).backward()
    return result.numpy(), x.grad.numpy()


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("dtype", [ol.float32, ol.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(5, 71, 777), (3, 2, 70001)], ids=str)
def test_threads_change_nothing(name, dtype, shape):
    array = (np.random.default_rng(0).random(shape) + 0.5).astype(dtype)
    whole = differentiated(OPERATIONS[name], array)
    pieces = [differentiated(OPERATIONS[name], part[None]) for part in array]
    for actual, expected in zip(whole, zip(*pieces, strict=True), strict=True):
        np.testing.assert_array_equal(actual, np.concatenate(expected))
