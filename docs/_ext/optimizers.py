"""Compare the optimizers by running them: their paths, their state and their options."""

import functools
import inspect
from collections.abc import Callable, Mapping

import numpy as np
from sphinx.application import Sphinx

import oarlock as ol
from docs._ext import problems
from docs._ext.fragments import Page, add_fragment, figure, gallery, say, table
from docs._ext.messages import translate
from docs._ext.problems import FRAME, START, STEPS, VALLEY
from doctests import docstrings, public

RATES = (1.0, 0.3, 0.1, 0.03, 0.01)


def _step(optimizer: object, weight: object, objective: Callable) -> None:
    def closure() -> float:
        loss, weight.grad = objective(weight.numpy())
        return loss

    closure()
    optimizer.step(*[closure] * ("closure" in inspect.signature(optimizer.step).parameters))


def _valley(weight: np.ndarray) -> tuple[float, np.ndarray]:
    (point,) = weight.tolist()
    return VALLEY.loss_at(*point), np.array([VALLEY.gradient_at(*point)])


def _path(name: public.Name, rate: float) -> np.ndarray:
    weight = ol.Parameter(np.array([START], np.float32))
    one_iteration = {"max_iter": 1} if _takes(name, "max_iter") else {}
    optimizer = name.value(learning_rate=rate, parameters=[weight], **one_iteration)
    path = [START]
    while len(path) <= STEPS and np.abs(path[-1]).max() < 10:
        _step(optimizer, weight, _valley)
        path.append(weight.tolist()[0])
    return np.array(path)


@functools.cache
def best_path(name: public.Name) -> tuple[float, np.ndarray]:
    """The rate that ends lowest in the valley without leaving the picture, and its path."""
    paths = {rate: _path(name, rate) for rate in RATES}
    inside = [rate for rate in RATES if np.abs(paths[rate] - (0, 0.75)).max() < 2]
    rate = min(inside, key=lambda rate: VALLEY.loss_at(*paths[rate][-30:].T).sum())
    return rate, paths[rate]


def draw_path(name: public.Name, style: str = "") -> str:
    _, path = best_path(name)
    line = FRAME.line(*path.T, "data")
    return f'<g class="path {style}">{line}{FRAME.dot(*path[-1], "end")}</g>'


def _path_card(name: public.Name) -> tuple[str, str]:
    rate, _ = best_path(name)
    picture = problems.picture(translate("Path"), ['<use href="#valley"/>', draw_path(name)])
    return picture, f"<small>\N{GREEK SMALL LETTER ETA} = {rate:g}</small>"


def paths(page: Page) -> str:
    contours = problems.contours(VALLEY)
    surface = f'<svg class="shared" aria-hidden="true"><g id="valley">{contours}</g></svg>'
    cards = {name: _path_card(name) for name in public.optimizers()}
    caption = say(
        "{steps} steps down Rosenbrock's valley toward the ring, each at the best of {count} "
        "learning rates. The paths show character, and are no ranking.",
        steps=STEPS,
        count=len(RATES),
    )
    return surface + gallery(page, cards, caption)


def _bytes(state: object) -> int:
    if isinstance(state, Mapping):
        state = list(state.values())
    return sum(map(_bytes, state)) if isinstance(state, list) else getattr(state, "nbytes", 0)


@functools.cache
def state_bytes(name: public.Name) -> str:
    if _takes(name, "history_size"):
        return say("grows with {option}", option="<code>history_size</code>")
    weight = ol.Parameter(np.ones((32, 32), np.float32))
    optimizer = name.value(learning_rate=0.1, parameters=[weight])
    _step(optimizer, weight, lambda w: (float((w * w).sum()), 2 * w))
    return str(round(_bytes(optimizer.state_dict()) / weight.numpy().size))


def _takes(name: public.Name, option: str) -> bool:
    """Whether it has the option, and not in name only. ``lamb_weight_decay`` is a weight decay."""
    if option == "moment_bits" and state_bytes(name) == "0":
        return False
    return any(
        entry.name.endswith(option) and not entry.description.startswith("Has no effect")
        for entry in docstrings.parameters(name)
    )


def optimizer_table(page: Page) -> str:
    options = {
        "weight_decay": say("Weight decay"),
        "grad_clip": say("Gradient clipping"),
        "multi_precision": say("Master weights"),
        "moment_bits": say("8-bit state"),
        "lazy_mode": say("Lazy sparse rows"),
        "offload": say("Offload"),
    }
    rows = [
        [
            f'<a href="{page.url(name)}"><code>{name.short}</code></a>',
            state_bytes(name),
            *("\N{CHECK MARK}" * _takes(name, x) for x in options),
        ]
        for name in public.optimizers()
    ]
    head = [say("Optimizer"), say("State bytes"), *options.values()]
    caption = say("State bytes are per float32 weight, with the default options.")
    return figure(table(head, rows, "features"), caption)


def setup(app: Sphinx) -> None:
    add_fragment(app, paths)
    add_fragment(app, optimizer_table)
