"""Find a control for each setting in a formula, and ask the package which values it may offer."""

import ast
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from doctests import formulas, public, schedules, trees

_FRACTIONS = (*(each / 20 for each in range(20)), 0.96, 0.97, 0.98, 0.99, 0.995, 0.999)
_DIGITS = (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
_LADDER = tuple(float(f"{digits}e{power}") for power in range(-14, 5) for digits in _DIGITS)
_SMALL_COUNT = 8


@dataclass(frozen=True)
class Stop:
    """One position of a control: its Python source, and what it gives the formula's symbols."""

    code: str
    symbols: dict[str, Any]


@dataclass(frozen=True)
class Control:
    """A slider, switch or menu for a parameter, or for one item of a tuple or list."""

    parameter: str
    kind: str
    stops: list[Stop]
    start: int
    item: int | None = None
    brackets: str = ""

    @property
    def label(self) -> str:
        return self.parameter if self.item is None else f"{self.parameter}[{self.item}]"


@dataclass(frozen=True)
class Call:
    """A call of an optimizer or scheduler, from which the controls start."""

    name: public.Name
    keywords: dict[str, Any]

    def having(self, parameter: str, item: int | None, value: Any) -> "Call":
        if item is not None:
            items = self.values[parameter]
            value = type(items)([*items[:item], value, *items[item + 1 :]])
        return replace(self, keywords=self.keywords | {parameter: value})

    def at(self, control: Control, position: int) -> "Call":
        return self.having(control.parameter, control.item, eval(control.stops[position].code))

    @property
    def values(self) -> dict[str, Any]:
        return formulas.arguments(self.name, self.keywords)

    @property
    def is_accepted(self) -> bool:
        is_optimizer = hasattr(self.name.value, "apply_gradients")
        weights = {"parameters": [np.zeros(2)]} if is_optimizer else {}
        try:
            self.name.value(**self.keywords, **weights)
        except ValueError:
            return False
        return True


def _numbers(call: Call, parameter: str, item: int | None, start: float) -> list[float]:
    """Whole numbers for a count, even steps for a fraction, and otherwise a logarithmic scale."""

    def accepts(value: float) -> bool:
        return call.having(parameter, item, value).is_accepted

    if "float" not in str(inspect.signature(call.name.value).parameters[parameter].annotation):
        offered = range(1, (_SMALL_COUNT if start < _SMALL_COUNT else schedules.EPOCHS) + 1)
    elif start < 0:
        offered = [-each or 0.0 for each in _FRACTIONS]
    elif accepts(0.95) and not accepts(1.5):
        offered = _FRACTIONS
    else:
        low = start / 100 or 1e-4
        offered = [each for each in _LADDER if low <= each <= max(10 * start, 1)]
    return sorted({start, *filter(accepts, offered)})


def _sliders(call: Call, parameter: str, symbols: list[str]) -> Iterator[Control]:
    value = call.values[parameter]
    brackets = {tuple: "()", list: "[]"}.get(type(value), "")
    for item, start in enumerate(value) if brackets else [(None, value)]:
        # A tuple has a symbol for each item. A list has one, which the browser joins from parts.
        symbol = symbols[item if isinstance(value, tuple) else 0]
        numbers = _numbers(call, parameter, item, start)
        stops = [
            Stop(repr(each), {symbol: [each] if isinstance(value, list) else each})
            for each in numbers
        ]
        yield Control(parameter, "slider", stops, numbers.index(start), item, brackets)


def _optional_slider(call: Call, parameter: str, symbol: str) -> Control:
    """A slider that ends at None, for which the formula works the value out."""
    accepted = (x for x in (0.9, 1.1) if call.having(parameter, None, x).is_accepted)
    values = [*_numbers(call, parameter, None, next(accepted)), None]
    stops = [Stop(repr(each), {symbol: each}) for each in values]
    return Control(parameter, "slider", stops, len(stops) - 1)


def _function_menu(name: public.Name, parameter: str, symbol: str) -> Control:
    stops = []
    for line in schedules.lines(name):
        keywords = ast.parse(f"dict({line})", mode="eval").body.keywords
        (function,) = (each.value for each in keywords if each.arg == parameter)
        (argument,) = function.args.args
        body = trees.from_python(ast.unparse(function.body))
        stops.append(
            Stop(ast.unparse(function), {symbol: {"argument": argument.arg, "body": body}})
        )
    return Control(parameter, "menu", stops, 0)


def controls(call: Call) -> Iterator[Control]:
    """Yield the controls of every parameter that the formula uses, in the signature's order."""
    symbols = formulas.symbols(call.name)
    options = formulas.options(call.name)
    values = call.values
    choices = [word for word in options if word not in values]
    for parameter, value in values.items():
        if parameter in options:
            stops = [Stop(repr(on), {options[parameter]: int(on)}) for on in (False, True)]
            yield Control(parameter, "switch", stops, int(value))
        elif value in choices:
            offered = [each for each in choices if call.having(parameter, None, each).is_accepted]
            stops = [
                Stop(f'"{chosen}"', {options[each]: int(each == chosen) for each in offered})
                for chosen in offered
            ]
            yield Control(parameter, "menu", stops, offered.index(value))
        elif parameter in symbols and callable(value):
            yield _function_menu(call.name, parameter, *symbols[parameter])
        elif parameter in formulas.derived(call.name):
            yield _optional_slider(call, parameter, *symbols[parameter])
        elif parameter in symbols:
            yield from _sliders(call, parameter, symbols[parameter])


def conflicts(call: Call, found: list[Control]) -> Iterator[dict[str, int]]:
    """Yield each pair of positions, by label, that the package accepts apart but not together."""
    for first, second in itertools.combinations(found, 2):
        ends = (0, len(second.stops) - 1)
        # A bound between two settings shows at their ends, so most pairs need only four calls.
        if all(call.at(first, i).at(second, j).is_accepted for i in (0, -1) for j in ends):
            continue
        for i in range(len(first.stops)):
            moved = call.at(first, i)
            for j in range(len(second.stops)):
                if not moved.at(second, j).is_accepted:
                    yield {first.label: i, second.label: j}
