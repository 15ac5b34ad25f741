import numpy as np
import pytest

import oarlock as ol
from tests.ops.cases import FLOATS


def test_default_types():
    made = [ol.zeros([1]), ol.full([1], 2), ol.full([], True), ol.arange(2), ol.arange(2.0)]
    made += [ol.to_tensor(1.0), ol.to_tensor([1]), ol.to_tensor(np.ones(1)), ol.randint(2)]
    assert [t.dtype.name for t in made] == [
        *("float32", "float32", "bool", "int64", "float32"),
        *("float32", "int64", "float64", "int64"),
    ]


def test_python_floats_reach_float64_unrounded():
    assert ol.to_tensor([0.1], "float64").item() == ol.full([1], 0.1, "float64").item() == 0.1
    assert (ol.ones([1], "float64") * [0.1]).item() == ol.cast(0.1, "float64").item() == 0.1


@pytest.mark.parametrize(
    "shape", [(2, 3), np.array([2, 3]), ol.to_tensor([2, 3]), [2.0, np.int8(3)]]
)
def test_a_shape_comes_in_any_container(shape):
    assert ol.ones(shape).shape == ol.randn(shape).shape == [2, 3]


@pytest.mark.parametrize("dtype", FLOATS)
def test_distributions(dtype):
    ol.seed(0)
    even = ol.uniform([50000], dtype, 2, 4).numpy().astype(float)
    normal = ol.randn([50000], dtype).numpy().astype(float)
    assert 2 <= even.min() < even.max() < 4  # rounding must not reach the bound
    moments = [even.mean(), even.var(), normal.mean(), normal.var()]
    assert moments == pytest.approx([3, 1 / 3, 0, 1], abs=0.02)
    assert set(ol.randint(-1, 2, [100], dtype).tolist()) == {-1, 0, 1}
    assert ol.rand([], dtype).shape == ol.randn([], dtype).shape == []


def test_the_seed_repeats_every_draw():
    def draw():
        return [t.tolist() for t in (ol.rand([4]), ol.randint(99, shape=[4]), ol.randperm(9))]

    ol.seed(3)
    first, second = draw(), draw()
    ol.seed(3)
    assert draw() == first
    assert all(a != b for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "bfloat16"])
def test_randperm_has_one_order_in_every_type(dtype):
    order = ol.randperm(257, dtype, generator=5)
    assert (order.dtype, sorted(order.tolist())) == (dtype, list(range(257)))
    assert order.tolist() == ol.randperm(257, generator=5).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ol.randperm(258, "bfloat16"), "cannot hold every integer"),
        (lambda: ol.randperm(-1), "n must be at least 0"),
        (lambda: ol.randint(3, 3), "empty"),
        (lambda: ol.uniform([1], min=1, max=0), "max must be"),
        (lambda: ol.uniform([1], "float16", 0, 1e6), "too wide for float16"),
        (lambda: ol.zeros([-1]), "shape must be at least 0"),
        (lambda: ol.full([1], 300, "uint8"), "does not fit"),
        (lambda: ol.arange(0, 1, 0), "step must not be 0"),
        (lambda: ol.ones([1], place="cuda"), "place must be"),
        (lambda: ol.to_tensor([[1], [2, 3]]), "rectangular"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
