"""Slots of every shape, reductions and transforms, as users declare them."""

import copy
import math
import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer import SGD, Optimizer, Reduction, Slot, Transform
from tests.optimizer.common import assert_identical, gradients_for, normal, train
from tests.optimizer.staged import (
    STAGED,
    Covering,
    Delayed,
    Distance,
    Factored,
    RowAdagrad,
    assert_held_tensor_is_passed_by,
)
from tests.processes import python

each_staged = pytest.mark.parametrize("cls", STAGED, ids=lambda cls: cls.__name__)
#: Rows and columns longer than a part, a chunk and a group of columns; and every rank.
SHAPES = [(), (5,), (3, 4), (2, 3, 4), (2, 2, 3, 1), (300, 7), (2, 1030), (2, 257, 3), (3, 20000)]


def assert_follows_reference(cls, weights, arrange=lambda gradient: gradient, tolerance=1e-11):
    expected = [np.array(weight, np.float64) for weight in weights]
    optimizer, states = cls(0.1, weights), [{} for _ in weights]
    for step in range(1, 4):
        train(optimizer, weights, [step], arrange)
        gradients = [each.astype(np.float64) for each in gradients_for(weights, step)]
        cls.reference(expected, gradients, states, step, 0.1)
    for weight, wanted, state in zip(weights, expected, states, strict=True):
        np.testing.assert_allclose(weight, wanted, rtol=tolerance, atol=tolerance)
        actual = optimizer.state_of(weight)
        assert actual.keys() == {"step", *state}
        for name, value in state.items():
            assert actual[name].shape == np.shape(value)
            np.testing.assert_allclose(actual[name], value, rtol=tolerance, atol=tolerance)


@each_staged
def test_a_rule_follows_its_reference(cls):
    assert_follows_reference(cls, normal(SHAPES, 0, np.float64))


@each_staged
def test_so_it_does_in_float32(cls):
    assert_follows_reference(cls, normal(SHAPES[:-1], 0), tolerance=1e-5)


@each_staged
def test_so_it_does_with_strided_weights_and_transposed_gradients(cls):
    wide, tall = normal([(6, 8), (300, 2, 3)], 0, np.float64)
    assert_follows_reference(cls, [wide[::2, ::-2], np.asfortranarray(tall)], np.asfortranarray)


@each_staged
def test_the_thread_count_changes_nothing(cls):
    results, before = [], ol.get_num_threads()
    try:
        for threads in 1, 3:
            ol.set_num_threads(threads)
            weights = normal([(600, 300), (3, 20000)], 0)
            results.append(train(cls(0.1, weights), weights))
    finally:
        ol.set_num_threads(before)
    assert_identical(*results)


@each_staged
def test_a_run_resumes_exactly_from_a_file_and_from_a_copy(cls, tmp_path):
    whole, half = normal(SHAPES[:4], 0), normal(SHAPES[:4], 0)
    train(cls(0.1, whole), whole, range(4))
    first, second = cls(0.1, half), cls(0.1, half)
    train(first, half, range(2))
    assert_identical(train(*copy.deepcopy((first, half)), range(2, 4)), whole)
    ol.save(first.state_dict(copy=False), tmp_path / "state")
    second.set_state_dict(ol.load(tmp_path / "state"))
    assert_identical(train(second, half, range(2, 4)), whole)


@pytest.mark.parametrize("cls", [cls for cls in STAGED if cls.stages], ids=lambda c: c.__name__)
def test_a_result_that_is_not_finite_leaves_its_tensor_out(cls):
    weights = normal([(3, 4), (2, 2)], 0)
    optimizer = cls(0.1, {"bad": weights[0], "good": weights[1]})
    train(optimizer, weights, [0])
    before, state = copy.deepcopy(weights), optimizer.state_dict()
    gradients = gradients_for(weights, 1)
    gradients[0][1, 2] = np.nan
    with pytest.warns(RuntimeWarning, match="parameter bad.* was not finite"):
        optimizer.apply_gradients(zip(weights, gradients, strict=True))
    assert_identical(weights[0], before[0])
    assert_identical(optimizer.state_dict()["state"]["bad"], state["state"]["bad"])
    assert_identical(optimizer.state_dict().get("common", {}), state.get("common", {}))
    # A result per optimizer is every tensor's.
    assert (weights[1] == before[1]).all() == (cls is Distance)


@each_staged
def test_an_empty_tensor_changes_no_other(cls):
    alone, weights = normal([(3, 4)], 0), normal([(3, 4), (0, 4), (3, 0)], 0)
    assert_identical(train(cls(0.1, weights), weights)[0], train(cls(0.1, alone), alone)[0])


@pytest.mark.parametrize("shape", [(9, 4), (9, 2, 300)])
def test_a_lazy_update_reduces_the_listed_rows_alone(shape):
    (table,), rows = normal([shape], 0), np.array([7, 1, 4])
    before, part = table.copy(), table[rows]
    lazy, dense = RowAdagrad(0.1, [table], lazy_mode=True), RowAdagrad(0.1, [part])
    train(dense, [part])
    for step in range(3):
        lazy.apply_gradients([(table, ol.SparseRows(rows, gradients_for([part], step)[0]))])
    before[rows] = part
    assert_identical(table, before)
    totals = np.full((*shape[:-1], 1), 0.25, np.float32)
    totals[rows] = dense.state_of(part)["total"]
    assert_identical(lazy.state_of(table)["total"], totals)


def test_a_lazy_update_is_refused_where_a_column_needs_every_row():
    table = np.ones((3, 2))
    with pytest.raises(ValueError, match="'columns' needs all of parameter 0"):
        Factored(0.1, [table], lazy_mode=True).apply_gradients(
            [(table, ol.SparseRows([0], np.ones((1, 2))))]
        )
    assert (table == 1).all()


def test_so_it_is_on_a_vector_for_any_axis():
    class ByColumn(Optimizer):
        stages = (Reduction("result", gradient, per="column"),)
        rule = staticmethod(add_result)

    vector = np.ones(4)
    with pytest.raises(ValueError, match="lazy_mode cannot apply"):
        ByColumn(0.1, [vector], lazy_mode=True).apply_gradients(
            [(vector, ol.SparseRows([1], [1.0]))]
        )


@pytest.mark.parametrize("bad", [0, 1])
def test_a_held_tensor_has_no_part_in_what_is_per_optimizer(bad):
    assert_held_tensor_is_passed_by(bad)


def test_a_state_dict_loads_though_the_rule_with_a_slot_per_optimizer_has_not_stepped():
    class Mixed(Distance):
        def rule_for(self, parameter, settings):
            return Mixed if len(parameter.shape) > 1 else SGD

    weights = normal([(2,), (2, 2)], 0)
    optimizer, resumed = Mixed(0.1, weights), Mixed(0.1, weights)
    train(optimizer, weights[:1])
    resumed.set_state_dict(optimizer.state_dict())
    assert resumed.state_of(weights[0])["step"] == 3


def test_a_sparse_gradient_acts_as_its_dense_form():
    gradient, results = ol.SparseRows([2, 0, 1, 2], np.arange(1.0, 9).reshape(4, 2)), []
    for given in gradient, gradient.to_dense(3):
        results.append(table := np.ones((3, 2)))
        Covering(0.1, [table]).apply_gradients([(table, given)])
    assert_identical(*results)


def test_factored_state_takes_no_memory_of_the_weights_size():
    weight, gradient = normal([(1000, 1000)] * 2, 0)
    train(Factored(0.1, [small := weight[:2].copy()]), [small])  # to compile
    tracemalloc.start()
    Factored(0.1, [weight]).apply_gradients([(weight, gradient)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weight.nbytes / 10


def test_each_of_many_16_bit_slots_is_rounded_with_noise_of_its_own():
    class Copies(Optimizer):
        slots = Delayed.slots

        @staticmethod
        def rule(param, grad, state, coefficients):
            return param, (grad, grad, grad, grad, grad, grad, grad)

    weight = np.zeros(20000, np.float32)
    optimizer = Copies(0.1, [weight], use_lowprecision_moment=True)
    optimizer.apply_gradients([(weight, np.full_like(weight, 1 + 2.0**-8))])
    rounded = np.array([optimizer.state_of(weight)[slot.name] for slot in Copies.slots])
    assert abs(np.corrcoef(rounded) - np.eye(7)).max() < 4 / math.sqrt(weight.size)


def test_a_class_may_choose_the_settings_and_the_rule_of_each_parameter():
    class Mixed(RowAdagrad):
        def settings_for(self, parameter, settings):
            return settings | {"_size": math.prod(parameter.shape)}

        def rule_for(self, parameter, settings):
            return Mixed if len(parameter.shape) > 1 else SGD

        @staticmethod
        def coefficients(rate, step, _size):
            return (rate / _size,)

    mixed, apart = normal([(2, 3), (3,)], 0), normal([(2, 3), (3,)], 0)
    train(Mixed(0.75, mixed), mixed)
    optimizers = RowAdagrad(0.125, apart[:1]), SGD(0.75, apart[1:])
    for step in range(3):
        for optimizer, *pair in zip(optimizers, apart, gradients_for(mixed, step), strict=True):
            optimizer.apply_gradients([pair])
    assert_identical(mixed, apart)


def gradient(param, grad, state, coefficients):
    return grad


def add_result(param, grad, state, coefficients):
    return param + state.result, ()


def stepped(weight, **declarations):
    optimizer = type("Own", (Optimizer,), {"rule": add_result} | declarations)(0.5, [weight])
    optimizer.apply_gradients([(weight, np.array([1.0, -1.0]))])


def test_a_transform_takes_settings_of_any_kind_from_each_group():
    class Named(Optimizer):
        stages = (Transform("result", gradient, lambda stack, how="abs": getattr(np, how)(stack)),)
        rule = staticmethod(add_result)

    first, second = np.zeros(2), np.zeros(2)
    optimizer = Named(0.1, [{"params": first}, {"params": second, "how": "negative"}])
    optimizer.apply_gradients([(first, [1.0, -2.0]), (second, [1.0, -2.0])])
    assert (first.tolist(), second.tolist()) == ([1, 2], [-1, 2])


@pytest.mark.parametrize("apply", [lambda stack: stack[0], lambda stack: None])
def test_a_transform_must_return_the_shape_that_it_was_given(apply):
    with pytest.raises(ValueError, match=r"shape that it was given, \[1, 2\]"):
        stepped(weight := np.ones(2), stages=(Transform("result", gradient, apply),))
    assert weight.tolist() == [1, 1]


class Rate(NamedTuple):
    rate: float


ROW = Reduction("result", gradient, per="row")
FAULTS = [
    ({"stages": ROW}, "tuple of Reduction and Transform"),
    ({"stages": (ROW, ROW)}, "has a stage named 'result'"),
    ({"stages": (ROW,), "slots": (Slot("result"),)}, "has a stage named 'result'"),
    ({"stages": (Reduction("result", gradient, per="rows"),)}, "must reduce per="),
    ({"stages": (Reduction("result", gradient, per="row", by="min"),)}, "must reduce by="),
    ({"stages": (Reduction(("a", "b"), gradient, per="row"),)}, "several names only"),
    ({"stages": (Reduction("total", gradient),)}, "must take total as an argument"),
    ({"stages": (Reduction("result", add_result, per="row"),)}, r"reads state\.result in stage"),
    ({"stages": (Reduction("result", SGD.rule, per="row"),)}, "one number from the function"),
    ({"slots": (Slot("result", per="row"),)}, r"must have Reduction\('result'"),
    ({"slots": (Slot("a", constant=True), Slot("b"))}, "only its last slots per element constant"),
    ({"slots": (Slot("result", per="axis"),)}, "must give each slot per="),
    ({"slots": (Slot("result", per="tensor"),)}, "whose field result gives that slot"),
    ({"slots": (Slot("result", per="tensor", from_weights=True),)}, "from the weights"),
    ({"rule": lambda p, g, s, c: (p - c.rate, ())}, "NamedTuple with that field"),
    (
        {
            "stages": (ROW,),
            "slots": (Slot("result", per="row"),),
            "rule": lambda p, g, s, c: (p, (s.result + g,)),
        },
        "state is a tuple of 0: the new value of each slot per element",
    ),
    (
        {
            "stages": (Reduction("result", gradient),),
            "coefficients": lambda rate, step, result: Rate(rate),
        },
        "per tensor or optimizer go to coefficients",
    ),
    ({"coefficients": lambda rate, step, _size: (rate,)}, "needs the setting '_size'"),
    ({"rule_for": lambda self, parameter, settings: None}, "rule_for must return a subclass"),
]


@pytest.mark.parametrize(("declarations", "message"), FAULTS)
def test_a_faulty_declaration_is_named(declarations, message):
    with pytest.raises(TypeError, match=message):
        stepped(np.ones(2), **declarations)


def test_a_second_process_compiles_no_stage():
    program = """
import numpy as np
from numba.core import event
from tests.optimizer.staged import STAGED
with event.install_recorder("numba:compile") as compiled:
    for cls in STAGED:
        weight = np.ones((2, 2))
        cls(0.1, [weight]).apply_gradients([(weight, weight.copy())])
print(len(compiled.buffer))
"""
    python("-c", program)
    assert python("-c", program) == "0"
