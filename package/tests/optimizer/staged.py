"""Rules that use every kind of slot and stage, each with a plain float64 reference.

``reference(weights, gradients, states, step, rate)`` updates lists of arrays and of dicts in place.
"""

import math
from typing import NamedTuple

import numpy as np
import pytest

from oarlock.optimizer import Optimizer, Reduction, Slot, Transform


def as_matrices(array):
    return array.reshape((1, 1, *array.shape)[-max(array.ndim, 2) :])


def like(matrices, weight):
    """Drop the axes that `as_matrices` added."""
    return matrices.reshape(matrices.shape[matrices.ndim - weight.ndim :])


def row_total(param, grad, state, c):
    return state.total + grad * grad


class RowAdagrad(Optimizer):
    """One sum of squares for each row."""

    slots = (Slot("total", per="row", initial=0.25),)
    stages = (Reduction("total", row_total, per="row", by="mean"),)

    @staticmethod
    def rule(param, grad, state, c):
        return param - c[0] * grad / math.sqrt(state.total), ()

    @staticmethod
    def reference(weights, gradients, states, step, rate):
        for weight, gradient, state in zip(weights, gradients, states, strict=True):
            squares = (as_matrices(gradient) ** 2).mean(-1, keepdims=True)
            state["total"] = state.get("total", 0.25) + like(squares, weight)
            weight -= rate * gradient / np.sqrt(state["total"])


class FactoredCoefficients(NamedTuple):
    rate: float
    keep: float
    rest: float


def factored_direction(param, grad, state, c):
    return grad / math.sqrt(state.rows * state.columns / state.overall)


class Factored(Optimizer):
    """A second moment that is the product of one for rows and one for columns, clipped by RMS."""

    slots = (Slot("rows", per="row"), Slot("columns", per="column"))
    stages = (
        Reduction(
            "rows", lambda p, g, s, c: c.keep * s.rows + c.rest * g * g, per="row", by="mean"
        ),
        Reduction(
            "columns",
            lambda p, g, s, c: c.keep * s.columns + c.rest * g * g,
            per="column",
            by="mean",
        ),
        Reduction("overall", lambda p, g, s, c: s.rows, per="matrix", by="mean"),
        Reduction("power", lambda p, g, s, c: factored_direction(p, g, s, c) ** 2, by="mean"),
    )

    @staticmethod
    def coefficients(rate, step, power):
        rest = step**-0.8
        return FactoredCoefficients(rate / max(1.0, math.sqrt(power)), 1 - rest, rest)

    @staticmethod
    def rule(param, grad, state, c):
        return param - c.rate * factored_direction(param, grad, state, c), ()

    @staticmethod
    def reference(weights, gradients, states, step, rate):
        rest = step**-0.8
        for weight, gradient, state in zip(weights, gradients, states, strict=True):
            squares, moments = as_matrices(gradient) ** 2, {}
            for name, axis in ("rows", -1), ("columns", -2):
                old = as_matrices(state[name]) if name in state else 0
                moments[name] = (1 - rest) * old + rest * squares.mean(axis, keepdims=True)
                state[name] = like(moments[name], weight)
            second = moments["rows"] * moments["columns"] / moments["rows"].mean(-2, keepdims=True)
            direction = gradient / np.sqrt(second).reshape(weight.shape)
            weight -= rate * direction / max(1, np.sqrt((direction**2).mean()))


class Covering(Optimizer):
    """The largest sum of squares in each row and column, with a norm and a sum along them."""

    slots = (Slot("rows", per="row"), Slot("columns", per="column"))
    stages = (
        Reduction("rows", lambda p, g, s, c: s.rows + g * g, per="row", by="max"),
        Reduction("columns", lambda p, g, s, c: s.columns - g * g, per="column", by="max"),
        Reduction("length", lambda p, g, s, c: g, per="column", by="norm"),
        Reduction("total", lambda p, g, s, c: abs(g), per="row"),
    )

    @staticmethod
    def rule(param, grad, state, c):
        return param - c[0] * grad / (
            state.rows - state.columns + state.length + state.total
        ), state

    @staticmethod
    def reference(weights, gradients, states, step, rate):
        for weight, gradient, state in zip(weights, gradients, states, strict=True):
            grad = as_matrices(gradient)
            old = {name: as_matrices(value) for name, value in state.items()}
            rows = (old.get("rows", 0) + grad**2).max(-1, keepdims=True)
            columns = (old.get("columns", 0) - grad**2).max(-2, keepdims=True)
            sizes = np.linalg.norm(grad, axis=-2, keepdims=True) + abs(grad).sum(-1, keepdims=True)
            weight -= (rate * grad / (rows - columns + sizes)).reshape(weight.shape)
            state["rows"], state["columns"] = (like(each, weight) for each in (rows, columns))


class DistanceCoefficients(NamedTuple):
    rate: float
    farthest: float
    squares: float
    own: float


class Distance(Optimizer):
    """A rate from how far all the weights have gone, with state per optimizer and per tensor."""

    slots = (
        Slot("farthest", per="optimizer", initial=0.5),
        Slot("start", from_weights=True, low_precision=False),
        Slot("squares", per="optimizer"),
        Slot("own", per="tensor", initial=1.0),
    )
    stages = (
        Reduction(
            ("distance", "gradient"),
            lambda p, g, s, c: (p - s.start, g),
            per="optimizer",
            by="norm",
        ),
        Reduction("spread", lambda p, g, s, c: abs(g), per="optimizer", by="mean"),
        Reduction("peak", lambda p, g, s, c: -abs(g), by="max"),
    )

    @staticmethod
    def coefficients(rate, step, distance, gradient, spread, peak, farthest, squares, own):
        farthest, squares, own = max(farthest, distance), squares + gradient**2, own - peak
        size = rate * farthest * spread / math.sqrt(squares * own + 1)
        return DistanceCoefficients(size, farthest, squares, own)

    @staticmethod
    def rule(param, grad, state, c):
        return param - c.rate * grad, (state.start,)

    @staticmethod
    def reference(weights, gradients, states, step, rate):
        for weight, state in zip(weights, states, strict=True):
            state.setdefault("start", weight.copy())
        moved = sum(((w - s["start"]) ** 2).sum() for w, s in zip(weights, states, strict=True))
        flat = np.concatenate([gradient.ravel() for gradient in gradients])
        farthest = max(states[0].get("farthest", 0.5), math.sqrt(moved))
        squares = states[0].get("squares", 0) + flat @ flat
        for weight, gradient, state in zip(weights, gradients, states, strict=True):
            own = state.get("own", 1) + abs(gradient).min()
            state.update(farthest=farthest, squares=squares, own=own)
            weight -= rate * farthest * abs(flat).mean() / math.sqrt(squares * own + 1) * gradient


def running_sums(stack, power=2):
    flat = (abs(stack) ** power).reshape(len(stack), -1)
    return flat.cumsum(1).reshape(stack.shape)


class Cumulative(Optimizer):
    """A transform, whose result a reduction then reads."""

    slots = (Slot("moment"),)
    stages = (
        Transform("sums", lambda p, g, s, c: s.moment + g, running_sums),
        Reduction("last", lambda p, g, s, c: s.sums, by="max"),
    )

    @staticmethod
    def coefficients(rate, step, last):
        return (rate / (1 + last),)

    @staticmethod
    def rule(param, grad, state, c):
        return param - c[0] * state.sums, (state.moment + grad,)

    @staticmethod
    def reference(weights, gradients, states, step, rate):
        for weight, gradient, state in zip(weights, gradients, states, strict=True):
            state["moment"] = state.get("moment", 0) + gradient
            sums = np.cumsum(state["moment"] ** 2).reshape(weight.shape)
            weight -= rate * sums / (1 + sums.max())


class Delayed(Optimizer):
    """Seven slots, which pass each gradient along."""

    slots = tuple(Slot(f"lag{number}") for number in range(7))

    @staticmethod
    def rule(param, grad, state, c):
        return param - c[0] * (grad + state.lag2 + state.lag6), (grad,) + state[:6]  # noqa: RUF005

    @staticmethod
    def reference(weights, gradients, states, step, rate):
        for weight, gradient, state in zip(weights, gradients, states, strict=True):
            lags = [state.get(f"lag{number}", 0 * gradient) for number in range(7)]
            weight -= rate * (gradient + lags[2] + lags[6])
            state.update({f"lag{at}": lag for at, lag in enumerate([gradient, *lags[:6]])})


STAGED = [RowAdagrad, Factored, Covering, Distance, Cumulative, Delayed]


class ClockCoefficients(NamedTuple):
    total: float
    clock: float


class Clocked(Optimizer):
    """Adds the sum of all the gradients, and counts its steps. A row may hold a tensor first."""

    slots = (Slot("clock", per="optimizer"),)
    stages = (
        Reduction("sums", lambda p, g, s, c: g, per="row"),
        Reduction("total", lambda p, g, s, c: g, per="optimizer"),
    )

    @staticmethod
    def coefficients(rate, step, total, clock):
        return ClockCoefficients(total, clock + 1)

    @staticmethod
    def rule(param, grad, state, c):
        return param + c.total, ()


def assert_held_tensor_is_passed_by(bad, move=np.array, **options):
    weights = [move(np.zeros(1)) for _ in range(2)]
    optimizer = Clocked(1.0, weights, **options)

    def step():
        gradients = [move(np.array([np.nan if at == bad else 3.0])) for at in range(2)]
        optimizer.apply_gradients(zip(weights, gradients, strict=True))
        return optimizer.state_dict()

    with pytest.warns(RuntimeWarning, match=f"parameter {bad} was not finite"):
        assert step()["common"] == {"clock": 1}
    assert [weight.item() for weight in weights] == ([0, 3] if bad == 0 else [3, 0])
