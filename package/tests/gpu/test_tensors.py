import ml_dtypes
import numpy as np
import pytest

import oarlock as ol
from oarlock._runtime import devices, transfers
from oarlock.testing import check_grad, check_output
from tests.ops.cases import CASES, FLOATS


@pytest.fixture
def gpu():
    return devices.resolve("gpu")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", CASES)
def test_output_and_gradient_are_right_and_stay_on_the_gpu(name, dtype, gpu):
    case, inputs = CASES[name], CASES[name].inputs(dtype)
    check_output(case.function, inputs, case.reference, place=gpu)
    check_grad(case.function, inputs, place=gpu)

    tensors = [ol.to_tensor(array, place=gpu, stop_gradient=False) for array in inputs]
    output = case.function(*tensors)
    output.backward()
    gradients = [getattr(t._grad, "values", t._grad) for t in tensors]
    assert {output.place, *map(devices.place_of, gradients)} == {gpu}


def test_new_tensors_have_the_values_of_the_cpu(gpu):
    def make(place):
        ol.seed(1)
        return [
            ol.full([2], 3, "bfloat16", place=place),
            ol.arange(3, place=place),
            ol.rand([3], place=place),
            ol.randn([3], "float16", place=place),
            ol.randint(9, place=place),
            ol.randperm(9, "int32", place=place),
            ol.nn.Linear(2, 2, place=place).weight,
            ol.nn.Embedding(3, 2, 1, place=place).weight,
        ]

    assert [(t.place, t.tolist()) for t in make(gpu)] == [(gpu, t.tolist()) for t in make("cpu")]


def test_gradients_cross_back_between_places(gpu):
    host, card = ol.Parameter([2.0]), ol.Parameter([3.0], place=gpu)
    for _ in range(2):
        ((host.cuda() * card).cpu() * host).backward()
    assert [(p.grad.place, p.grad.item()) for p in (host, card)] == [("cpu", 24), (gpu, 8)]


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + ol.ones([2, 2]),
        lambda x: np.ones((2, 2), np.float32) @ x,
        lambda x: ol.concat([x, x.cpu()]),
        lambda x: ol.nn.Linear(2, 2)(x),
        lambda x: ol.nn.functional.cross_entropy(x, ol.to_tensor([0, 1])),
        lambda x: setattr(x, "grad", np.ones((2, 2))),
    ],
)
def test_mixing_places_is_an_error(mix, gpu):
    with pytest.raises(ValueError, match=r"move \w+ with \.cpu\(\) or \.cuda\(\)"):
        mix(ol.ones([2, 2], place=gpu))


def test_an_index_out_of_range_is_an_error(gpu):
    with pytest.raises(IndexError):
        ol.ones([2], place=gpu)[[2]]
    with pytest.raises(ValueError, match="from 0 to 1"):
        ol.nn.Embedding(2, 2, place=gpu)([2])


def test_a_layer_moves_and_loads_a_cpu_state(gpu):
    source, layer = ol.nn.Linear(2, 1), ol.nn.Linear(2, 1).to(gpu)
    layer.set_state_dict(source.state_dict())
    output = layer([[1.0, 0.0]])
    assert (output.place, output.item()) == (gpu, source.weight[0].item())
    assert type(layer.state_dict()["bias"]) is np.ndarray


def test_an_executor_runs_a_program_on_its_place(gpu):
    w = ol.Parameter([[2.0], [3.0]])
    with ol.static.program_guard(program := ol.static.Program()):
        y = (ol.static.data("x", [None, 2]) @ w + ol.ones([1])) * [2.0] * 5
        [(_, gradient)] = ol.static.append_backward(y)
    results = ol.static.Executor(gpu).run(
        program, {"x": [[1, 1]]}, [y, gradient], return_numpy=False
    )
    assert [(t.place, t.tolist()) for t in results] == [(gpu, [[60]]), (gpu, [[10], [10]])]
    assert w.place == gpu


@pytest.mark.parametrize("index", [[5], [-4], ([0], [2]), np.array([True] * 4)], ids=str)
def test_a_write_out_of_range_is_an_error_and_writes_nothing(index, gpu):
    x = ol.zeros([3, 2], place=gpu)
    with pytest.raises(IndexError):
        x[index] = 9
    assert not x.numpy().any()


def test_a_pinned_buffer_may_be_reused_as_soon_as_it_is_uploaded(gpu):
    buffer = transfers.pinned(4096).view(np.float32)
    x = ol.zeros([len(buffer)], place=gpu)
    buffer[:] = 1
    x.set_value(buffer)
    buffer[:] = 2
    assert (x.numpy() == 1).all()


@pytest.mark.parametrize("look_up", ["embedding", "index"])
def test_repeated_rows_get_the_gradient_of_the_cpu_bit_for_bit(look_up, gpu):
    random = np.random.default_rng(0)
    count = 40 if devices.simulated() else 4000
    rows, seed = random.integers(3, size=count), random.standard_normal((count, 2), np.float32)
    gradients = []
    for place in "cpu", gpu:
        table, ids = ol.nn.Embedding(3, 2, place=place), ol.to_tensor(rows, place=place)
        (table(ids) if look_up == "embedding" else table.weight[ids]).backward(seed)
        gradients.append(table.weight.grad.tolist())
    assert gradients[0] == gradients[1]


# Simulated threads are slow, and a simulated block is one warp whatever the width.
@pytest.mark.parametrize("shape", [(5, 37)] if devices.simulated() else [(301, 37), (3, 17_001)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_of_any_width_agree_with_the_cpu(shape, dtype, gpu):
    array = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    labels = np.r_[-100, np.arange(1, shape[0]) % shape[1]]

    def computed(place):
        x = ol.to_tensor(array, place=place, stop_gradient=False)
        loss = ol.nn.functional.cross_entropy(x * 2 + x[0], labels.tolist())
        results = [loss, ol.nn.functional.softmax(x), x.sum(0), x.T.mean(0), x.T[::2].clone()]
        loss.backward()
        return [each.numpy().astype(float) for each in (*results, x.grad)]

    error = 4 * float(ml_dtypes.finfo(dtype).eps)
    for found, expected in zip(computed(gpu), computed("cpu"), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=error * abs(expected).max())


def test_a_label_out_of_range_is_an_error(gpu):
    with pytest.raises(ValueError, match="from 0 to 1, but one is 2"):
        ol.nn.functional.cross_entropy(ol.ones([2, 2], place=gpu), [0, 2])
