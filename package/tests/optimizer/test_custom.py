"""Optimizers as users write them."""

import collections
import enum
import random
from typing import NamedTuple

import numba
import numpy as np
import pytest

import oarlock as ol
from oarlock._runtime.fingerprint import fingerprint
from oarlock.optimizer import SGD, Optimizer, Slot


def stepped(weight=None, **declarations):
    """Return the weight and the state after a step of a class with these declarations."""
    weight = np.ones(2, np.float32) if weight is None else weight
    optimizer = type("Own", (Optimizer,), {"rule": descend} | declarations)(0.5, {"w": weight})
    optimizer.apply_gradients([(weight, np.array([1, -1], np.float32))])
    state = optimizer.state_dict()["state"]["w"]
    return weight.tolist(), [state[slot.name].tolist() for slot in optimizer.slots]


def descend(param, grad, state, coefficients):
    return param - coefficients[0] * grad, state


class Values(NamedTuple):
    rate: float
    step: int


class Sums(NamedTuple):
    plain: float
    squares: float


def test_coefficients_may_be_a_named_tuple():
    def rule(param, grad, state, values):
        return param - values.rate * grad + values.step, state

    result = stepped(rule=rule, coefficients=lambda rate, step: Values(rate, int(step)))
    assert result == ([1.5, 2.5], [])


def test_the_new_state_may_be_a_named_tuple():
    def rule(param, grad, state, coefficients):
        old = Sums(*state)
        return param, Sums(old.plain + grad, old.squares + grad * grad)

    assert stepped(rule=rule, slots=(Slot("a"), Slot("b"))) == ([1, 1], [[1, -1], [1, 1]])


@pytest.mark.parametrize("name", ["rescale_grad", "transform"])
def test_a_setting_may_have_a_name_that_another_optimizer_uses(name):
    coefficients = eval(f"lambda rate, step, {name}=0.5: (rate * {name},)")
    assert stepped(coefficients=coefficients) == ([0.75, 1.25], [])


def test_a_rule_may_be_compiled_already():
    assert stepped(rule=staticmethod(numba.njit(descend))) == ([0.5, 1.5], [])


def test_a_rule_may_return_early_and_return_integers():
    def rule(param, grad, state, coefficients):
        if grad > 0:
            return 0, (7,)
        return param - grad, (grad,)

    assert stepped(rule=rule, slots=[Slot("a")]) == ([0, 2], [[7, -1]])


@pytest.mark.parametrize(
    "make",
    [
        lambda names: collections.namedtuple("Kind", names),
        lambda names: enum.IntEnum("Kind", names),
    ],
)
def test_an_edited_named_tuple_or_enum_is_not_served_from_the_cache(make):
    def using(kind):
        return lambda: kind

    assert fingerprint(using(make("a b"))) == fingerprint(using(make("a b")))
    assert fingerprint(using(make("a b"))) != fingerprint(using(make("b a")))


def positive(value):
    if value < 0:
        raise ValueError
    return value


def noisy(value):
    return value + np.random.normal()  # noqa: NPY002


def recursive(value):
    return value if value < 1 else recursive(value / 2)


gauss, compiled_noisy, compiled_positive = random.gauss, numba.njit(noisy), numba.njit(positive)

FAULTS = [
    ({"rule": lambda p, g, s, c: (p - noisy(g), s)}, "noisy draws random numbers"),
    ({"rule": lambda p, g, s, c: (p - compiled_noisy(g), s)}, "noisy draws random numbers"),
    ({"rule": lambda p, g, s, c: (p - gauss(0.0, 1.0), s)}, "draws random numbers"),
    ({"coefficients": lambda rate, step: (random.random(),)}, "draws random numbers"),
    ({"rule": lambda p, g, s, c: (p - compiled_positive(g), s)}, "may not raise or assert"),
    ({"rule": lambda p, g, s, c: (p - recursive(g), s)}, "may not call itself"),
    ({"coefficients": lambda rate, step, regularizer=1.0: (rate,)}, "setting 'regularizer'"),
    ({"coefficients": lambda rate, step, offload=1.0: (rate,)}, "setting 'offload'"),
    ({"slots": ("mean",)}, "tuple of Slot"),
    ({"slots": Slot("mean")}, "tuple of Slot"),
    ({"rule": lambda self, p, g, s, c: (p, s)}, "rule as a staticmethod"),
    ({"rule": classmethod(lambda cls, p, g, s, c: (p, s))}, "rule as a staticmethod"),
    ({"coefficients": lambda self, rate, step: (rate,)}, "coefficients as a staticmethod"),
    ({"coefficients": lambda rate, step, *, beta=1: (rate,)}, "keyword-only"),
    ({"slots": (Slot("a"),), "rule": lambda p, g, s, c: (p, [g])}, "state is a tuple of 1"),
    ({"rule": lambda p, g, s, c: (p - positive(g), s)}, "positive .* may not raise or assert"),
    ({"rule": lambda p, g, s, c: SGD.rule(p, g, s, c)}, "cannot compile the optimizer's rule"),
    ({"coefficients": lambda rate, step: (len(SGD.slots),)}, "cannot compile .* coefficients"),
]


@pytest.mark.parametrize(("declarations", "message"), FAULTS)
def test_a_faulty_declaration_is_named_and_nothing_is_written(declarations, message):
    weight = np.ones(2, np.float32)
    with pytest.raises(TypeError, match=message):
        stepped(weight, **declarations)
    assert weight.tolist() == [1, 1]


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_scaler_runs_an_overridden_step_on_the_true_gradients(by_hand):
    weight, scaler, seen = ol.Parameter([1.0]), ol.amp.GradScaler(init_loss_scaling=8), []

    class Watching(SGD):
        def step(self):
            seen.append(weight.grad.item())
            super().step()

    optimizer = Watching(0.25, [weight])
    for gradient in (np.inf, 2.0):
        weight.grad = [scaler.scale(gradient)]
        if by_hand:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        with pytest.raises(RuntimeError, match="already stepped"):
            scaler.step(optimizer)
        scaler.update()
    assert (seen, weight.item(), optimizer.skipped_steps) == ([2.0], 0.5, 1)
    assert scaler.state_dict()["scale"] == 4
