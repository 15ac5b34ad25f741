"""The forms of ``parameters``, groups, and what a step does or refuses to do to them."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer import SGD, Adam, AdamW, Momentum, RMSProp
from tests.optimizer.common import assert_identical, each_dtype, each_optimizer, normal, train

FORMS = {
    "list": lambda a, b: [a, b],
    "tuple": lambda a, b: (a, b),
    "generator": lambda a, b: (w for w in (a, b)),
    "pairs": lambda a, b: [("a", a), ("b", b)],
    "dict": lambda a, b: {"a": a, "b": b},
    "one group": lambda a, b: {"params": [a, b]},
    "groups": lambda a, b: [{"params": a}, {"params": {"b": b}}],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "make", [np.array, ol.Parameter, lambda x: ol.Tensor(x, stop_gradient=False)]
)
def test_every_form_of_parameters_is_updated(form, make):
    a, b = make([1.0]), make([2.0, 3.0])
    SGD(0.5, FORMS[form](a, b)).apply_gradients([(a, [1.0]), (b, [2.0, 4.0])])
    assert (a.tolist(), b.tolist()) == ([0.5], [1.0, 1.0])


def test_a_lone_array_is_one_parameter_not_its_rows():
    w = np.zeros((2, 2))
    optimizer = SGD(1.0, w)
    optimizer.apply_gradients([(w[:], np.eye(2))])  # another view of the same memory is it too
    assert list(optimizer.state_dict()["state"]) == ["0"]
    assert_identical(w + np.eye(2), np.zeros((2, 2)))


@pytest.mark.parametrize(
    ("parameters", "error", "message"),
    [
        ([], ValueError, "empty"),
        (iter(()), ValueError, "used up"),
        ([{"params": []}], ValueError, "empty"),
        (3.0, TypeError, "must be a list"),
        ([1.0, 2.0], TypeError, "tensor or an array"),
        ([np.float32(1)], TypeError, "tensor or an array"),
        (ol.nn.Linear(1, 1), TypeError, r"model.parameters\(\)"),
        ([np.ones(2, int)], TypeError, "not int64"),
        ([np.ones(2, ">c8")], TypeError, ">c8"),
        ([np.ones(2, ">f4")], TypeError, ">f4"),
        ([np.ma.ones(2)], TypeError, "mask"),
        ([np.frombuffer(bytes(8))], ValueError, "read-only"),
        ([np.lib.stride_tricks.as_strided(np.ones(3), (2, 2), (8, 8))], ValueError, "share memory"),
        ([ol.to_tensor([1.0])], ValueError, "stop_gradient"),
        ([("a", np.ones(1)), ("a", np.ones(1))], ValueError, "two parameters are named 'a'"),
        ([{"learning_rate": 1}], ValueError, "'params'"),
        ([{"params": np.ones(1), "lr": 0.01}], ValueError, r"'learning_rate'.*multiplier.*0\.1$"),
        ([{"params": np.ones(1), "weight_decy": 0}], ValueError, "'weight_decay'"),
        ([{"params": np.ones(1), "beta1": 1.5}], ValueError, "beta1"),
    ],
)
def test_bad_parameters_are_refused_at_once(parameters, error, message):
    with pytest.raises(error, match=message):
        Adam(0.1, parameters=parameters)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (SGD, {"learning_rate": -0.1}),
        (SGD, {"learning_rate": float("nan")}),
        (SGD, {"learning_rate": "0.1"}),
        (SGD, {"weight_decay": -0.1}),
        (SGD, {"grad_clip": 1.0}),
        (AdamW, {"weight_decay": -0.1}),
        (AdamW, {"weight_decay": ol.regularizer.L2Decay(0.1)}),
        (AdamW, {"lr_ratio": 0.5}),
        (Adam, {"beta2": 1.0}),
        (Adam, {"amsgrad": "False"}),
        (RMSProp, {"rho": 1.5}),
    ],
)
def test_a_bad_option_is_named(cls, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        cls(**{"learning_rate": 0.1, **options}, parameters=[np.ones(1)])


@pytest.mark.parametrize("number", [1, np.int8(1), np.float32(1), np.ones(1), ol.to_tensor([1.0])])
def test_any_kind_of_number_acts_as_a_float(number):
    results = []
    for rate, beta in (number, number / 2), (1.0, 0.5):
        weights = normal([(3,)], 0)
        results.append(train(Adam(rate, beta1=beta, parameters=weights), weights))
    assert_identical(*results)


def test_overlapping_parameters_are_refused_but_interleaved_ones_work():
    base = np.zeros((2, 4))
    with pytest.raises(ValueError, match="overlaps"):
        SGD(1.0, [base[:, :3], base[:, 2:]])
    even, odd = base[:, ::2], base[:, 1:2]
    SGD(1.0, [even, odd]).apply_gradients([(even, np.full((2, 2), -1)), (odd, np.full((2, 1), -2))])
    assert base.tolist() == [[1, 2, 1, 0]] * 2


def test_a_tied_parameter_steps_once():
    w = ol.Parameter(np.ones(1))
    w.grad = np.ones(1)
    SGD(0.1, [w, w]).step()
    assert w.item() == 0.9
    with pytest.raises(ValueError, match="two groups"):
        SGD(0.1, [{"params": w}, {"params": w, "learning_rate": 2}])


def test_groups_and_parameters_have_settings_of_their_own():
    a, b = (ol.Parameter(np.ones(1)) for _ in range(2))
    c = ol.Parameter(
        np.ones(1), learning_rate=3, regularizer=ol.regularizer.L1Decay(2), need_clip=False
    )
    group = {"params": [b, c], "learning_rate": 0.5, "weight_decay": 1.0, "momentum": 0.0}
    optimizer = Momentum(0.1, 0.5, [{"params": [a]}, group], grad_clip=ol.nn.ClipGradByValue(1))
    optimizer.apply_gradients((w, [4.0]) for w in (a, b, c))
    np.testing.assert_allclose([a.item(), b.item(), c.item()], [0.9, 0.9, 0.1], rtol=1e-14)
    c.learning_rate = 0  # seen by the next step
    optimizer.apply_gradients((w, [0.0]) for w in (a, b, c))
    np.testing.assert_allclose([a.item(), b.item(), c.item()], [0.85, 0.855, 0.1], rtol=1e-14)
    assert (b.learning_rate, b.regularizer) == (1.0, None)


def test_a_parameters_own_regularizer_replaces_decoupled_decay():
    w = ol.Parameter(np.ones(1), regularizer=ol.regularizer.L2Decay(0.0))
    AdamW(0.1, parameters=[w], weight_decay=0.5).apply_gradients([(w, [0.0])])
    assert w.item() == 1


def test_a_callback_that_needs_names_refuses_unnamed_parameters():
    with pytest.raises(ValueError, match=r"named_parameters\(\)"):
        AdamW(parameters=[np.ones(1)], apply_decay_param_fun=lambda name: True)


def test_a_frozen_parameter_or_one_without_a_gradient_is_left_alone():
    frozen, unused = ol.Parameter([1.0]), ol.Parameter([1.0])
    optimizer = AdamW(0.1, parameters=[frozen, unused], weight_decay=0.5)
    (frozen * unused).backward()
    frozen.stop_gradient = True
    optimizer.step()
    optimizer.clear_grad()
    moved = unused.item()
    optimizer.step()
    optimizer.apply_gradients([(frozen, [1.0]), (unused, None)])
    assert (frozen.item(), unused.item()) == (1.0, moved)
    assert [state["step"] for state in optimizer.state_dict()["state"].values()] == [0, 1]


def test_step_on_bare_arrays_points_to_apply_gradients():
    with pytest.raises(RuntimeError, match="apply_gradients"):
        SGD(0.1, [np.ones(1)]).step()


@each_dtype
@pytest.mark.parametrize("kind", [ol.float64, ol.float16, ol.bfloat16, ">f4", np.int8, bool, list])
def test_a_gradient_of_any_type_acts_by_its_values(dtype, kind):
    w, values = np.full(67, 2, dtype), np.arange(67) % 2
    gradient = values.tolist() if kind is list else values.astype(kind)
    SGD(0.5, [w]).apply_gradients([(w, gradient)])
    assert w.tolist() == (2 - values / 2).tolist()
    assert np.array_equal(gradient, values)


def test_a_gradient_that_is_another_parameter_is_read_before_the_step():
    a, b = np.ones(3), np.full(3, 2.0)
    optimizer = SGD(1.0, [a, b])
    optimizer.apply_gradients([(a, np.zeros(3)), (b, np.zeros(3))])
    for expected in ([-1, 1], [-2, 2]):
        optimizer.apply_gradients([(a, b), (b, a)])
        assert [a[0], b[0]] == expected


@each_optimizer
@pytest.mark.parametrize(
    ("gradient", "error", "message"),
    [
        (np.ones((2, 3), np.float32), ValueError, r"parameter 1 has shape \[2, 3\]"),
        (np.ones(6, np.float32), ValueError, "shape"),
        (np.float32(1), ValueError, "shape"),
        (np.ones((3, 2), complex), TypeError, "real numbers"),
        (np.ma.ones((3, 2)), TypeError, "mask"),
        ("gradient", TypeError, "real numbers"),
        (ol.SparseRows([3], np.ones((1, 2))), ValueError, "from 0 to 2"),
        (ol.SparseRows([0], np.ones((1, 3))), ValueError, "shape"),
    ],
)
def test_a_refused_step_changes_nothing(cls, gradient, error, message):
    weights, expected = normal([(4,), (3, 2)], 0), normal([(4,), (3, 2)], 0)
    optimizer = cls(0.01, parameters=weights)
    for step in range(3):
        with pytest.raises(error, match=message):
            optimizer.apply_gradients([(weights[0], np.ones(4)), (weights[1], gradient)])
        train(optimizer, weights, [step])
    assert_identical(weights, train(cls(0.01, parameters=expected), expected))


def test_unknown_and_repeated_parameters_are_refused():
    w = np.ones(2)
    optimizer = SGD(0.1, [w])
    with pytest.raises(ValueError, match="not among"):
        optimizer.apply_gradients([(w.copy(), w)])
    with pytest.raises(ValueError, match="two gradients"):
        optimizer.apply_gradients([(w, np.ones(2)), (w, np.ones(2))])
    with pytest.raises(TypeError, match="pairs"):
        optimizer.apply_gradients([w, np.ones(2)])
    assert w.tolist() == [1, 1]


@pytest.mark.parametrize("stepped", [False, True])
def test_an_array_made_read_only_later_is_not_written(stepped):
    a, b = np.ones(2), np.ones(2)
    optimizer, pairs = SGD(1.0, [a, b]), [(a, np.ones(2)), (b, np.ones(2))]
    optimizer.apply_gradients(pairs[: 1 + stepped])
    b.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        optimizer.apply_gradients(pairs)
    assert (a[0], b[0]) == (0, 1 - stepped)


def test_an_array_resized_in_place_is_refused():
    w = np.ones(4)
    optimizer = Adam(parameters=[w])
    optimizer.apply_gradients([(w, np.ones(4))])
    with pytest.raises(ValueError, match="referenc"):  # NumPy knows that the optimizer holds it
        w.resize(10**6)
    w.resize((2, 2))
    with pytest.raises(ValueError, match="now has shape"):
        optimizer.apply_gradients([(w, np.ones((2, 2)))])


def test_storage_replaced_before_a_first_gradient_does_not_disturb_the_others():
    first, late = ol.Parameter(np.zeros(2, np.float32)), ol.nn.Linear(1, 1)
    optimizer = SGD(1.0, [first, late.bias])
    optimizer.apply_gradients([(first, np.ones(2, np.float32))])
    late.to(dtype="float64")
    optimizer.apply_gradients([(first, ol.SparseRows([0], [1.0])), (late.bias, [1.0])])
    assert (first.tolist(), late.bias.tolist()) == ([-2, -1], [-1])
