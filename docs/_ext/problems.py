"""The small problems that the optimizers descend in the pictures."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from docs._ext import charts

START = (-1.25, 1.55)
STEPS = 100
FRAME = charts.Frame(0, 0, 180, 130, (-2, 2), (-0.9, 2.4))
LEVELS = (0.16, 0.8, 2.25, 4.8, 9, 16)

_compile = functools.cache(functools.partial(compile, filename="<problem>", mode="eval"))


@dataclass(frozen=True)
class Problem:
    """A loss that is quadratic in ``y``, and its gradient, as Python in ``x`` and ``y``.

    The still pictures, the browser and the script that a reader copies all use this text.
    """

    title: str
    loss: str
    gradient: tuple[str, str]
    minima: tuple[tuple[float, float], ...]

    def loss_at(self, x: float | np.ndarray, y: float | np.ndarray) -> float | np.ndarray:
        return eval(_compile(self.loss), {"x": x, "y": y})

    def gradient_at(self, x: float, y: float) -> list[float]:
        return [eval(_compile(slope), {"x": x, "y": y}) for slope in self.gradient]


VALLEY = Problem(
    title="Rosenbrock's valley",
    loss="(1 - x)**2 + 4 * (y - x * x)**2",
    gradient=("2 * (x - 1) - 16 * x * (y - x * x)", "8 * (y - x * x)"),
    minima=((1, 1),),
)
PROBLEMS = (
    VALLEY,
    Problem(
        title="An ill-conditioned bowl",
        loss="(x - 1)**2 / 2 + 8 * (y - 0.5)**2",
        gradient=("x - 1", "16 * (y - 0.5)"),
        minima=((1, 0.5),),
    ),
    Problem(
        title="A rotated bowl",
        loss="(x - 1)**2 / 2 + 4 * (y - x + 0.5)**2",
        gradient=("x - 1 - 8 * (y - x + 0.5)", "8 * (y - x + 0.5)"),
        minima=((1, 0.5),),
    ),
    Problem(
        title="Two minima and a saddle point",
        loss="(x * x - 1)**2 + 2 * (y - 0.25)**2",
        gradient=("4 * x * (x * x - 1)", "4 * (y - 0.25)"),
        minima=((-1, 0.25), (1, 0.25)),
    ),
)


@functools.cache
def contours(problem: Problem) -> str:
    """Draw the level lines, by solving the quadratic in ``y``, and a ring at each minimum."""
    x = np.linspace(-2.1, 2.1, 2000)
    below, middle, above = (problem.loss_at(x, y) for y in (-1, 0, 1))
    curvature = (above + below) / 2 - middle
    floor = (below - above) / (4 * curvature)
    # The points of a loop crowd toward its ends, where it turns.
    spacing = (1 - np.cos(np.linspace(0, np.pi, 40))) / 2
    parts = []
    for level in LEVELS:
        squares = (level - problem.loss_at(x, floor)) / curvature
        inside = np.flatnonzero(squares >= 0)
        for loop in np.split(inside, np.flatnonzero(np.diff(inside) > 1) + 1):
            at = loop[np.round(spacing * (len(loop) - 1)).astype(int)]
            reach = np.sqrt(squares[at])
            xs = np.concatenate([x[at], x[at][::-1]])
            ys = np.concatenate([floor[at] + reach, (floor[at] - reach)[::-1]])
            parts.append(FRAME.line([*xs, xs[0]], [*ys, ys[0]], "grid"))
    return "".join([*parts, *(FRAME.dot(*point, "goal") for point in problem.minima)])


def picture(label: str, parts: Iterable[str]) -> str:
    return charts.svg(FRAME.width, FRAME.height, label, parts)
