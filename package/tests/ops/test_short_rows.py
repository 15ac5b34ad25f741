"""The CPU takes short rows several at a time, and must give what it gives for long ones."""

import numpy as np
import pytest
from scipy import special

import oarlock as ol
from oarlock.testing import check_output

F = ol.nn.functional
each_shape = pytest.mark.parametrize(
    "shape", [(1, 1), (63, 3), (64, 32), (65, 33), (129, 10), (20011, 7), (0, 4)], ids=str
)


def scores(shape, dtype="float32"):
    return np.random.default_rng(0).normal(0, 5, shape).astype(dtype)


@each_shape
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_softmax(shape, dtype):
    check_output(F.softmax, [scores(shape, dtype)], lambda x: special.softmax(x, -1))


@each_shape
def test_cross_entropy_and_its_gradient(shape):
    x = ol.Parameter(scores(shape))
    labels = np.arange(shape[0]) % (shape[1] + 1) - 1
    losses = F.cross_entropy(x, labels, ignore_index=-1, reduction="none")
    losses.sum().backward()
    logs = special.log_softmax(x.numpy().astype(float), -1)
    wanted = labels[:, None] == np.arange(shape[1])
    check_output(lambda: losses, [], -(wanted * logs).sum(-1))
    check_output(lambda: x.grad, [], (np.exp(logs) - wanted) * (labels >= 0)[:, None])


@pytest.mark.parametrize("width", [3, 40])
def test_a_row_that_is_not_finite_leaves_its_neighbours_alone(width):
    x = np.full((5, width), -np.inf, np.float32)
    x[:, :2] = [[0, 0], [np.nan, 0], [-np.inf, -np.inf], [np.inf, 0], [3e38, -3e38]]
    expected = [[0.5, 0.5], *[[np.nan, np.nan]] * 3, [1, 0]]
    np.testing.assert_array_equal(F.softmax(x).numpy()[:, :2], expected)


@pytest.mark.parametrize("shape", [(9001, 3), (5, 2051, 2), (3, 2, 20000)], ids=str)
def test_copies_of_short_and_long_lines(shape):
    x = scores(shape)
    joined = ol.concat([x, np.flip(x), x[..., :1]], -1)
    np.testing.assert_array_equal(joined, np.concatenate([x, np.flip(x), x[..., :1]], -1))
    w = ol.Parameter(x)
    w.sum(0).backward(x[0])
    np.testing.assert_array_equal(w.grad, np.broadcast_to(x[0], shape))


@pytest.mark.parametrize("shape", [(9001, 3), (3, 20000), (130, 127)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_operands_may_repeat_rows_or_have_gaps_between_them(shape, dtype):
    wider = scores((2 * shape[0], shape[1] + 2), dtype)
    gapped = wider[::-2, 1:-1]
    for other in gapped[0], gapped[:, :1], wider[::2, 2:]:
        expected = (gapped.astype("float32") * other.astype("float32")).astype(dtype)
        product = ol.Parameter(gapped) * other
        assert product.numpy().tobytes() == expected.tobytes()
