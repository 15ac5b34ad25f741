"""Compare the formula in a docstring with the code that it describes."""

import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from doctests import docstrings, latex, public, schedules, trees
from doctests.public import Name

# These print no closed form: they search, iterate on a matrix or follow a metric.
NOT_EXECUTED = {"LBFGS", "Muon", "ReduceOnPlateau"}

STEPS = 12
# Ordinary gradients, then those near the root of an epsilon, and near an epsilon itself.
SCALES = (1.0, 1e-3, 1e-7)
TOLERANCE = 1e-10

#: Unusual numbers that `_unusual` would choose out of range, or where they would change nothing.
UNUSUAL = {
    "Adafactor": {"learning_rate": 0.4, "epsilon1": 1e-4, "epsilon2": 0.9, "clip_threshold": 1.1},
    "Prodigy": {"beta3": 0.8, "d0": 0.01, "d_coef": 30.0, "growth_rate": 1.5},
    "ScheduleFreeAdamW": {"warmup_steps": 4},
}

MATH = re.compile(r"^\.\. math::(.*(?:\n(?: .*)?$)*)", re.MULTILINE)
_ROLE = re.compile(r":math:`([^`]+)`")
_DERIVED = re.compile(r"By\s+default\s+:math:`([^`]+=[^`]+)`")


def executed(names: list[Name]) -> list[Name]:
    """Those of the names whose formulas are executed."""
    return [name for name in names if name.short not in NOT_EXECUTED]


def printed(name: Name) -> str:
    """The displayed math of a docstring, as one list of assignments."""
    blocks = MATH.findall(name.docstring)
    return r" \\ ".join(block.strip() for block in blocks)


def options(name: Name) -> dict[str, str]:
    """The symbol of each flag or quoted choice on which the formula branches."""
    found = re.finditer(r"\\mathtt\{(.+?)\}", printed(name))
    return {option[1].replace("\\", ""): option[0] for option in found}


def reads_past_gradients(formula: str) -> bool:
    """Whether ``g`` is the list of all gradients so far, indexed by step."""
    return "g_i" in formula


def symbols(name: Name) -> dict[str, list[str]]:
    """Each parameter's symbol: the first math in its description, or two for a pair."""
    found = {}
    for entry in docstrings.parameters(name):
        if roles := _ROLE.findall(entry.description):
            parts = roles[0].strip("()[]").split(",")
            if entry.type.startswith("tuple") and len(parts) == 1:
                parts = roles[:2]
            found[entry.name] = [latex.symbol(part) for part in parts]
    return found


def derived(name: Name) -> dict[str, str]:
    """The assignment, such as ``b = 2 a``, that a parameter's description gives for None."""
    return {
        entry.name: found[1]
        for entry in docstrings.parameters(name)
        if (found := _DERIVED.search(entry.description))
    }


def arguments(name: Name, keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords and the other parameters' defaults, with zero for None."""
    call = inspect.signature(name.value).bind_partial(**keywords)
    call.apply_defaults()
    return {word: 0.0 if value is None else value for word, value in call.arguments.items()}


def scope_of(name: Name, keywords: dict[str, Any]) -> dict[str, Any]:
    """The value that a call gives to each symbol of the formula."""
    values = arguments(name, keywords)
    # An option is a flag, or a quoted choice that is true when it is the one made.
    scope = {
        symbol: values.get(word, word in values.values()) for word, symbol in options(name).items()
    }
    given = inspect.signature(name.value).bind_partial(**keywords)
    given.apply_defaults()
    for word, parts in symbols(name).items():
        if word not in derived(name) or given.arguments[word] is not None:
            items = values[word] if parts[1:] else [values[word]]
            scope.update(zip(parts, (0.0 if x is None else x for x in items), strict=True))
    return scope


def schedule_problems(name: Name, formula: str) -> Iterator[str]:
    """Yield the settings and epochs at which the formula misses the scheduler's rate."""
    for line in schedules.lines(name):
        scope = scope_of(name, schedules.keywords(line))
        for epoch, rate in enumerate(schedules.rates(name, line)):
            latex.run(formula, now := {**scope, "t": epoch})
            if not abs(now[r"\eta_t"] - rate) <= TOLERANCE * rate:
                yield f"{line}: at epoch {epoch} the code gives {rate}"


def _unusual(default: Any, index: int) -> Any:
    """A valid value that is not the default, and is unlike that of any other parameter."""
    if isinstance(default, tuple):
        return tuple(_unusual(each, index) for each in default)
    if isinstance(default, int) and default > 0:
        return default + 2
    return default * (0.95 - 0.03 * index) if default else 0.1 + 0.01 * index


def settings(name: Name) -> Iterator[dict[str, Any]]:
    """The defaults and unusual numbers, each with every choice of the formula's options."""
    defaults = {
        word: None if parameter.default is parameter.empty else parameter.default
        for word, parameter in inspect.signature(name.value).parameters.items()
    }
    unusual = {word: _unusual(defaults[word], i) for i, word in enumerate(symbols(name))}
    unusual |= {word: x for word, x in UNUSUAL.get(name.short, {}).items() if word in defaults}
    flags = options(name)
    for numbers in ({}, unusual):
        for choice in itertools.product((False, True), repeat=len(flags)):
            yield {
                "lr" if "lr" in defaults else "learning_rate": 0.01,
                **numbers,
                **dict(zip(sorted(flags), choice, strict=True)),
            }


def inputs(scale: float) -> tuple[np.ndarray, np.ndarray]:
    """A first weight, and a gradient of wavering size and sign for each step."""
    random = np.random.default_rng(0)
    weight = random.normal(size=(4, 6))
    gradients = scale * random.normal(size=(STEPS, 4, 6)) * random.choice([0.01, 1], (STEPS, 1, 6))
    return weight, gradients


@functools.cache
def _trajectory(name: Name, setting: int, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """The gradients, and the weights before and after each real step."""
    weight, gradients = inputs(scale)
    optimizer = name.value(parameters=[weight], **list(settings(name))[setting])
    weights = [weight.copy()]
    for gradient in gradients:
        optimizer.apply_gradients([(weight, gradient)])
        weights.append(weight.copy())
    return gradients, np.array(weights)


def first_state(name: Name, scope: dict[str, Any]) -> trees.Program:
    """State starts at zero, unless the text says otherwise in the form ``v_0 = 1``."""
    program = [(state, 0.0) for state in sorted(latex.assigned(printed(name)) - {"p", "g", *scope})]
    for role in _ROLE.findall(name.docstring):
        if start := re.fullmatch(r"((?:\\hat )?\S+)_0 (=.+)", role):
            program += latex.parse("".join(start.groups()), scope)
    defaults = (each for text in derived(name).values() for each in latex.parse(text, scope))
    return program + [(symbol, ["default", symbol, tree]) for symbol, tree in defaults]


def first_miss(
    name: Name, formula: str, scope: dict[str, Any], gradients: np.ndarray, weights: np.ndarray
) -> str | None:
    """Run a formula in ``scope`` from the first weights, and say where it leaves the others."""
    scope["p"] = weights[0]
    trees.run(first_state(name, scope), scope)
    for step, gradient in enumerate(gradients, 1):
        scope["g"] = [None, *gradients] if reads_past_gradients(formula) else gradient
        scope["t"] = step
        latex.run(formula, scope)
        # The distance moved is compared, since a wrong step is small beside the weight.
        moved, rounding = weights[step] - weights[0], STEPS * np.spacing(weights[step])
        error = np.abs(scope["p"] - weights[step])
        if not (error <= TOLERANCE * np.abs(moved).max() + np.abs(rounding)).all():
            return f"step {step} is off by {error.max()}"
    return None


def update_problems(name: Name, formula: str) -> Iterator[str]:
    """Yield the settings and steps at which the formula misses the optimizer's weights."""
    for (index, keywords), scale in itertools.product(enumerate(settings(name)), SCALES):
        gradients, weights = _trajectory(name, index, scale)
        if miss := first_miss(name, formula, scope_of(name, keywords), gradients, weights):
            yield f"{keywords}, gradients near {scale}: {miss}"


def problems(name: Name, formula: str) -> Iterator[str]:
    """Yield each way in which the code does not do what the formula says."""
    return (schedule_problems if name in public.schedulers() else update_problems)(name, formula)
