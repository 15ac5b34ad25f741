"""A program runs as few native calls, with the results of eager mode."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import oarlock as ol
from oarlock._kernels.operations import cpu
from oarlock._kernels.passes import cpu as passes
from oarlock.nn import functional as F
from tests.ops.cases import CASES

LABELS = np.arange(9) % 5


def perceptron(*widths):
    ol.seed(0)
    layers = [ol.nn.Linear(*pair) for pair in pairwise(widths)]
    return ol.nn.Sequential(*(each for layer in layers for each in (layer, ol.nn.ReLU())))[:-1]


def trainer(*widths):
    """Return a model, and a function that trains it on a batch in static mode."""
    model = perceptron(*widths)
    with ol.static.program_guard(program := ol.static.Program()):
        scores = model(ol.static.data("x", [None, widths[0]]))
        loss = F.cross_entropy(scores, ol.static.data("labels", [None], "int64"))
        ol.optimizer.AdamW(0.01).minimize(loss)
    return model, lambda x, y: ol.static.Executor().run(program, {"x": x, "labels": y}, [loss])[0]


def weights(model):
    return [parameter.tolist() for parameter in model.parameters()]


def test_training_is_bit_for_bit_that_of_eager_mode():
    (static, step), eager = trainer(300, 70, 50, 5), perceptron(300, 70, 50, 5)
    optimizer = ol.optimizer.AdamW(0.01, parameters=eager.parameters())
    for rows in 9, 1, 9, 4:
        x = np.random.default_rng(rows).standard_normal((rows, 300), np.float32)
        x = np.asfortranarray(x) if rows == 4 else x
        loss = F.cross_entropy(eager(x), LABELS[:rows])
        optimizer.minimize(loss)
        optimizer.clear_grad()
        assert step(x, LABELS[:rows]) == loss.item()
    assert weights(static) == weights(eager)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", CASES)
def test_every_operation_and_gradient_is_bit_for_bit_that_of_eager_mode(name, dtype):
    def computed():
        inputs = [ol.Parameter(array) for array in CASES[name].inputs(dtype)]
        output = CASES[name].function(*inputs) * 2
        return inputs, output, (output * output).sum()

    eager_inputs, eager_output, loss = computed()
    loss.backward()
    gradients = [each.grad for each in eager_inputs]
    dense = [
        g.to_dense(len(x)) if hasattr(g, "rows") else g
        for g, x in zip(gradients, eager_inputs, strict=True)
    ]
    with ol.static.program_guard(program := ol.static.Program()):
        inputs, output, loss = computed()
        fetches = [output, *(gradient for _, gradient in ol.static.append_backward(loss, inputs))]
    found = ol.static.Executor().run(program, fetch_list=fetches)
    assert [each.tolist() for each in found] == [each.tolist() for each in (eager_output, *dense)]


def test_a_step_is_one_native_call_and_a_new_program_compiles_nothing(monkeypatch):
    trainer(6, 7, 5)[1](np.ones((9, 6)), LABELS)
    _, step = trainer(20, 33, 17, 5)
    compiled, calls, execute = passes.kernel_of.cache_info().currsize, [], cpu._execute
    monkeypatch.setattr(cpu, "_execute", lambda *given: calls.append(given) or execute(*given))
    step(np.ones((9, 20)), LABELS)
    assert len(calls) == 1
    assert passes.kernel_of.cache_info().currsize == compiled


def test_a_bad_label_is_named_and_changes_nothing():
    model, step = trainer(6, 7, 5)
    step(np.ones((9, 6)), LABELS)
    before = weights(model)
    with pytest.raises(ValueError, match="from 0 to 4, but one is 5"):
        step(np.ones((9, 6)), LABELS + 1)
    assert weights(model) == before


@pytest.mark.parametrize("bias_shape", [(4,), (1, 4), (4, 1), (4, 4), (), (2, 1, 4)], ids=str)
def test_a_product_takes_over_only_what_leaves_every_fetch_right(bias_shape):
    random = np.random.default_rng(0)
    x, w, bias = (random.integers(-9, 9, shape) * 1.0 for shape in [(4, 4), (4, 4), bias_shape])
    with ol.static.program_guard(program := ol.static.Program()):
        given, weight = ol.static.data("x", [4, 4], "float64"), ol.Parameter(w)
        product = given @ weight
        biased = product + np.array(bias)
        late = F.relu(given @ weight) + np.array(bias)
        turned = (given @ weight).T + np.array(bias)
        doubled = (twice := given @ weight) + twice
        fetches = [F.relu(biased), late, turned, doubled, biased, product]
    expected = [np.maximum(x @ w + bias, 0), np.maximum(x @ w, 0) + bias, (x @ w).T + bias]
    expected += [2 * x @ w, x @ w + bias, x @ w]
    for count in 4, 5, 6:
        found = ol.static.Executor().run(program, {"x": x}, fetches[:count], use_prune=True)
        assert [each.tolist() for each in found] == [each.tolist() for each in expected[:count]]


def test_a_mask_may_keep_another_count_at_each_run():
    with ol.static.program_guard(program := ol.static.Program()):
        x = ol.static.data("x", [4]) * 2
        total = (x[x > 0] + ol.static.data("y", [None])).sum()

    def run(x, y):
        return ol.static.Executor().run(program, {"x": x, "y": y}, [total])[0]

    assert [run([1, 1, 0, 0], [1, 2]), run([0, 0, 0, 0], [1]), run([1] * 4, [1])] == [7, 0, 12]
    with pytest.raises(ValueError, match="do not broadcast"):
        run([1, 1, 1, 0], [1, 2])


def test_threads_may_run_one_program_at_once():
    with ol.static.program_guard(program := ol.static.Program()):
        x = ol.static.data("x", [300, 300])
        total = ((x + 1) @ (x + 2)).mean()

    def run(number):
        return ol.static.Executor().run(program, {"x": np.full((300, 300), number)}, [total])[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(40))) == [300 * (n + 1) * (n + 2) for n in range(40)]


def test_a_batch_may_be_empty_and_an_index_is_still_checked():
    with ol.static.program_guard(program := ol.static.Program()):
        x, w = ol.static.data("x", [None, None]), ol.Parameter([2.0])
        rows = (x * w)[ol.static.data("i", [None], "int64")]
        [(_, gradient)] = ol.static.append_backward((rows * rows).sum())

    def run(x, i):
        return ol.static.Executor().run(program, {"x": x, "i": np.array(i, int)}, [gradient])[0]

    assert [run(np.ones((2, 2)), [1]), run(np.ones((2, 2)), []), run(np.ones((0, 2)), [])] == [
        8,
        0,
        0,
    ]
    with pytest.raises(IndexError):
        run(np.ones((0, 2)), [0])


def test_values_that_are_not_fetched_share_their_memory():
    with ol.static.program_guard(program := ol.static.Program()):
        y = ol.static.data("x", [1000])
        for _ in range(2000):
            y = y + 1
    run = partial(ol.static.Executor().run, program, {"x": np.zeros(1000, np.float32)}, [y])
    assert run()[0].tolist() == [2000] * 1000
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * 4000
