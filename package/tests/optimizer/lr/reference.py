"""The cases on which schedulers are compared, and their curves, built another way than ours.

Where a scheduler has a closed form, these use the recurrence, or interpolate between corners.
Nothing here imports Oarlock.
"""

import itertools
import math
import operator
from typing import NamedTuple

import numpy as np

EPOCHS = 40  # past the end of every case
T = np.arange(EPOCHS)


def compound(rate, factor):
    """Start at ``rate`` and multiply by ``factor(epoch)`` on entering each later epoch."""
    return list(itertools.accumulate(map(factor, range(1, EPOCHS)), operator.mul, initial=rate))


def fall(start, end, length, count=None):
    """Half a cosine wave of ``length`` epochs, through the half-angle identity."""
    return start + (end - start) * np.sin(np.arange(count or length) * np.pi / length / 2) ** 2


def joined(*pieces):
    """Put pieces end to end, and hold the last value."""
    curve = np.concatenate(pieces)
    return curve[np.minimum(T, len(curve) - 1)]


def waves(up, down, height):
    triangle = np.interp(T, [0, up], [0, 1], period=up + down)
    return 0.1 + 0.4 * triangle * height


class Case(NamedTuple):
    id: str
    arguments: tuple  # positional, which pins their order to Paddle's
    curve: list

    def build(self, lr, **options):
        """Return the scheduler from ``lr``, which is Oarlock's module or Paddle's."""
        arguments = [a.build(lr) if isinstance(a, Case) else a for a in self.arguments]
        return getattr(lr, self.id.split("-")[0])(*arguments, **options)


_COSINE = Case("CosineAnnealingDecay", (0.5, 10), fall(0.5, 0, 10, EPOCHS))
_PRODUCT = Case("MultiplicativeDecay", (0.5, lambda t: t / (t + 2)), 1 / ((T + 1) * (T + 2)))
_WARMUP = Case("LinearWarmup-constant", (0.3, 4, 0.1, 0.5), joined([0.1, 0.2, 0.3, 0.4, 0.3]))
CASES = [
    _COSINE,
    _PRODUCT,
    _WARMUP,
    Case("CosineAnnealingDecay-floor", (0.5, 7, 0.1), fall(0.5, 0.1, 7, EPOCHS)),
    Case("CosineAnnealingWarmRestarts", (0.5, 6), joined(*[fall(0.5, 0, 6)] * 7)),
    Case(
        "CosineAnnealingWarmRestarts-longer",
        (0.5, 2, 3, 0.1),
        joined(*(fall(0.5, 0.1, n) for n in (2, 6, 18, 54))),
    ),
    Case("CyclicLR", (0.1, 0.5, 4), waves(4, 4, 1)),
    Case("CyclicLR-halving", (0.1, 0.5, 3, 5, "triangular2"), waves(3, 5, 0.5 ** (T // 8))),
    Case("CyclicLR-fading", (0.1, 0.5, 5, 2, "exp_range", 0.9), waves(5, 2, 0.9**T)),
    Case(
        "CyclicLR-by_cycle",
        (0.1, 0.5, 4, None, "triangular", 1.0, lambda cycle: 1 / cycle),
        waves(4, 4, 1 / (1 + T // 8)),
    ),
    Case(
        "CyclicLR-by_epoch",
        (0.1, 0.5, 4, None, "triangular", 1.0, lambda t: 1 / (1 + t), "iterations"),
        waves(4, 4, 1 / (1 + T)),
    ),
    Case("ExponentialDecay", (0.5, 0.9), compound(0.5, lambda t: 0.9)),
    Case("InverseTimeDecay", (0.5, 0.25), compound(0.5, lambda t: (3 + t) / (4 + t))),
    Case("LambdaDecay", (0.5, lambda t: 0.95**t), compound(0.5, lambda t: 0.95)),
    Case("LinearLR", (0.6, 8), np.interp(T, [0, 8], [0.2, 0.6])),
    Case("LinearLR-falling", (0.5, 10, 1.0, 0.2), np.interp(T, [0, 10], [0.5, 0.1])),
    Case("LinearWarmup-cosine", (_COSINE, 2, 0.0, 0.5), joined([0, 0.25], _COSINE.curve)),
    Case("LinearWarmup-product", (_PRODUCT, 2, 0.0, 0.5), joined([0, 0.25], _PRODUCT.curve)),
    Case("LinearWarmup-twice", (_WARMUP, 2, 0.0, 0.1), joined([0, 0.05], _WARMUP.curve)),
    Case("MultiStepDecay", (0.5, [3, 9]), compound(0.5, lambda t: 0.1 if t in (3, 9) else 1)),
    Case("MultiStepDecay-at_zero", (0.5, [0, 5], 0.5), joined([0.25] * 5, [0.125])),
    Case("NaturalExpDecay", (0.5, 0.1), compound(0.5, lambda t: math.e**-0.1)),
    Case("NoamDecay", (64, 9), np.minimum(T / 27, np.maximum(T, 1) ** -0.5) / 8),
    Case("NoamDecay-scaled", (4, 1, 3.0), joined([0], 1.5 / np.sqrt(T + 1))),
    Case("OneCycleLR", (0.5, 20), joined(fall(0.02, 0.5, 5), fall(0.5, 1e-4, 14), [1e-4])),
    Case(
        "OneCycleLR-linear",
        (0.5, 15, 10.0, 0.01, 0.3, "linear"),
        np.interp(T, [0, 3.5, 14], [0.05, 0.5, 0.01]),
    ),
    Case(
        "OneCycleLR-three_phase",
        (0.5, 20, 10.0, 0.01, 0.25, "cos", True),
        joined(fall(0.05, 0.5, 4), fall(0.5, 0.05, 4), fall(0.05, 0.01, 11), [0.01]),
    ),
    Case("PiecewiseDecay", ([2, 5], [0.3, 0.5, 0.1]), joined([0.3] * 2, [0.5] * 3, [0.1])),
    Case("PolynomialDecay", (0.5, 10), np.interp(T, [0, 10], [0.5, 1e-4])),
    Case(
        "PolynomialDecay-root", (0.5, 8, 0.1, 0.5), 0.1 + 0.4 * np.interp(T, [0, 8], [1, 0]) ** 0.5
    ),
    Case(
        "PolynomialDecay-cycle",
        (0.5, 15, 0.1, 2.0, True),
        0.1 + 0.4 * (1 - T / np.repeat([15, 30, 45], [16, 15, 9])) ** 2,
    ),
    Case("StepDecay", (0.5, 15), np.repeat([0.5, 0.05, 0.005], [15, 15, 10])),
    Case("StepDecay-halving", (0.5, 3, 0.5), compound(0.5, lambda t: 1 if t % 3 else 0.5)),
]

# ReduceOnPlateau's arguments, and a positive metric that wanders with ever smaller gains.
PLATEAUS = {
    "ReduceOnPlateau": (0.5,),
    "ReduceOnPlateau-impatient": (0.5, "min", 0.5, 0),
    "ReduceOnPlateau-max": (0.5, "max", 0.5, 2),
    "ReduceOnPlateau-relative": (0.5, "min", 0.5, 1, 0.05),
    "ReduceOnPlateau-absolute": (0.5, "min", 0.5, 1, 0.05, "abs"),
    "ReduceOnPlateau-cooldown": (0.5, "min", 0.5, 1, 1e-4, "rel", 3),
    "ReduceOnPlateau-floor": (0.5, "min", 0.5, 1, 1e-4, "rel", 0, 0.1),
    "ReduceOnPlateau-epsilon": (0.5, "min", 0.5, 1, 1e-4, "rel", 0, 0, 0.05),
}
METRICS = (5 + 3 * 0.8**T + 0.2 * np.sin(2.0 * T)).tolist()


def stepped(scheduler, count=EPOCHS):
    """Return the next ``count`` rates, from the current one, stepping between them."""
    rates = [scheduler()]
    for _ in range(count - 1):
        scheduler.step()
        rates.append(scheduler())
    return rates


def fed(scheduler, metrics):
    """Return the rate after each metric."""
    rates = []
    for metric in metrics:
        scheduler.step(metric)
        rates.append(scheduler())
    return rates
