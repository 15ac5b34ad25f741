r"""Evaluate a formula as it is printed, in float64 and element by element.

A formula is a list of assignments, `x \leftarrow ...` or `x = ...`, separated by `\\`. Whatever
this reader does not know is an error, so no part of a formula can go unchecked.
"""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

_LAYOUT = re.compile(
    r"\\(begin|end)\{aligned\}|\\(left|right|[bB]ig+[lr]?|quad|qquad)(?![a-zA-Z])|(?<!\\)\\[,;:! ]"
)
_TOKEN = re.compile(
    r"\\(?:begin|end|mathtt|mathrm|operatorname|text)\{[^}]*\}|\\[a-zA-Z]+|\\.|\d+(?:\.\d+)?|\S"
)
_GREEK = re.compile(
    r"\\(alpha|beta|gamma|[dD]elta|(var)?epsilon|eta|theta|kappa|lambda|mu|nu|rho|sigma|tau|"
    r"phi|psi|Pi|omega)"
)
_ACCENTS = (r"\hat", r"\bar", r"\tilde")
_COMPARISONS = {
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
    r"\le": operator.le,
    r"\ge": operator.ge,
    r"\ne": operator.ne,
}
_FUNCTIONS = {
    r"\cos": np.cos,
    r"\exp": np.exp,
    r"\log": np.log,
    r"\max": np.maximum,
    r"\min": np.minimum,
    r"\operatorname{clip}": np.clip,
    r"\operatorname{sign}": np.sign,
}
_BRACKETS = {
    "(": (")", np.float64),
    "{": ("}", np.float64),
    "[": ("]", np.float64),  # around a condition, 1 if it holds
    "|": ("|", np.abs),
    r"\lvert": (r"\rvert", np.abs),
    r"\|": (r"\|", np.linalg.norm),
    r"\lVert": (r"\rVert", np.linalg.norm),
    r"\lfloor": (r"\rfloor", np.floor),
    r"\lceil": (r"\rceil", np.ceil),
}
_SERIES = {r"\sum": sum, r"\prod": np.prod}
_CONSTANTS = {r"\pi": np.pi, r"\text{otherwise}": 1.0}
_ASSIGN = (r"\leftarrow", "=")
_END = "end of formula"


class FormulaError(ValueError):
    """The formula cannot be read, or uses a symbol that nothing defines."""


@functools.cache
def _tokens(latex: str) -> list[str]:
    return [*_TOKEN.findall(_LAYOUT.sub(" ", latex)), _END]


def _is_letter(token: str) -> bool:
    is_word = token.startswith((r"\mathtt", r"\mathrm"))
    return is_word or bool(re.fullmatch("[a-zA-Z]", token) or _GREEK.fullmatch(token))


class _Reader:
    """A recursive-descent parser that computes as it reads."""

    def __init__(self, latex: str, look_up: Callable[[str], Any]) -> None:
        self.tokens, self.at = _tokens(latex), 0
        self.look_up = look_up
        self.indices: dict[str, int] = {}
        self.closers: list[str] = []

    @property
    def next(self) -> str:
        return self.tokens[min(self.at, len(self.tokens) - 1)]

    def take(self, *expected: str) -> str:
        token = self.next
        if token == _END or (expected and token not in expected):
            read = " ".join(self.tokens[max(0, self.at - 6) : self.at])
            raise FormulaError(f"did not expect {token} after {read}")
        self.at += 1
        return token

    def accept(self, *tokens: str) -> str | None:
        return self.take() if self.next in tokens else None

    def group(self) -> str:
        """The text of the next token, or of the braces that it opens."""
        if not self.accept("{"):
            return self.take()
        text = ""
        while not self.accept("}"):
            text += self.group()
        return text

    def letter(self) -> str:
        token = self.take()
        return f"{token} {self.group()}" if token in _ACCENTS else token

    def symbol(self) -> str:
        letter = self.letter()
        return f"{letter}_{self.group()}" if self.accept("_") else letter

    def condition(self) -> Any:
        value = self.comparison()
        while joint := self.accept(r"\land", r"\lor"):
            value = (np.logical_and if joint == r"\land" else np.logical_or)(
                value, self.comparison()
            )
        return value

    def comparison(self) -> Any:
        if self.accept(r"\lnot"):
            return np.logical_not(self.comparison())
        value = self.sum()
        sign = self.accept(*_COMPARISONS)
        return _COMPARISONS[sign](value, self.sum()) if sign else value

    def sum(self) -> Any:
        value = -self.product() if self.accept("-") else self.product()
        while sign := self.accept("+", "-"):
            value = value + self.product() if sign == "+" else value - self.product()
        return value

    def product(self) -> Any:
        value = self.power()
        while True:
            if sign := self.accept("/", r"\bmod"):
                value = value / self.power() if sign == "/" else value % self.power()
                if self.at_factor():
                    raise FormulaError(rf"a {sign} b c is ambiguous: use brackets or \frac")
            elif self.accept(r"\cdot", r"\odot") or self.at_factor():
                value = value * self.power()
            else:
                return value

    def at_factor(self) -> bool:
        token = self.next
        openers = (*_BRACKETS, *_FUNCTIONS, *_SERIES, *_ACCENTS, r"\pi", r"\frac", r"\sqrt")
        opens = token in (*openers, r"\begin{cases}") or _is_letter(token) or token[0].isdigit()
        return opens and [token] != self.closers[-1:]

    def power(self) -> Any:
        value = self.factor()
        return value ** self.script() if self.accept("^") else value

    def script(self) -> Any:
        if self.next[0].isdigit() and len(self.next) > 1:
            raise FormulaError(f"^{self.next} raises its first digit alone: use braces")
        return self.factor()

    def factor(self) -> Any:
        if _is_letter(self.next) or self.next in _ACCENTS:
            return self.variable()
        token = self.take()
        if token in _BRACKETS:
            closer, function = _BRACKETS[token]
            self.closers.append(closer)
            value = self.condition()
            self.take(self.closers.pop())
            return function(value)
        if token in _FUNCTIONS:
            return _FUNCTIONS[token](*self.arguments())
        if token in _SERIES:
            return np.float64(_SERIES[token](self.terms()))
        if token == r"\frac":
            return self.factor() / self.factor()
        if token == r"\sqrt":
            return np.sqrt(self.factor())
        if token == r"\begin{cases}":
            return self.cases()
        if token in _CONSTANTS or token[0].isdigit():
            return np.float64(_CONSTANTS.get(token, token))
        raise FormulaError(f"cannot evaluate {token}")

    def arguments(self) -> list[Any]:
        self.take("(")
        values = [self.sum()]
        while self.take(",", ")") == ",":
            values.append(self.sum())
        return values

    def variable(self) -> Any:
        start, name = self.at, self.symbol()
        if name in self.indices:
            return np.float64(self.indices[name])
        end, self.at = self.at, start
        if (letter := self.letter()) != name and isinstance(items := self.look_up(letter), list):
            self.take("_")
            return np.float64(items[int(self.factor())])
        self.at = end
        value = self.look_up(name)
        if value is None:
            raise FormulaError(f"{name} is neither assigned nor the symbol of a parameter")
        return np.float64(value(*self.arguments()) if callable(value) else value)

    def terms(self) -> list[Any]:
        r"""Read ``_{i=1}^{n} term``, or ``_i term`` where ``i`` runs over a list."""
        self.take("_")
        if self.accept("{"):
            index, _, first, _, _ = (
                self.take(),
                self.take("="),
                self.sum(),
                self.take("}"),
                self.take("^"),
            )
            values = range(int(first), int(self.script()) + 1)
        else:
            index = self.take()
            lists = (self.look_up(token) for token in self.tokens[self.at :])
            values = range(len(next(each for each in lists if isinstance(each, list))))
        start, terms = self.at, []
        for value in [*values] or [values.start]:  # an empty series is read once, to pass it
            self.at, self.indices[index] = start, value
            terms.append(self.product())
        del self.indices[index]
        return terms[: len(values)]

    def cases(self) -> Any:
        values, conditions = [], []
        while not self.accept(r"\end{cases}"):
            values.append(self.sum())
            self.take("&")
            self.accept(r"\text{if }")
            conditions.append(np.bool_(self.condition()))
            self.accept(r"\\")
        return np.select(conditions, values, np.nan)[()]


def symbol(latex: str) -> str:
    r"""Spell a symbol as :func:`run` does, so that ``\beta_{1}`` and ``\beta_1`` are one."""
    return _Reader(latex, {}.get).symbol()


def assigned(latex: str) -> set[str]:
    """The symbols on the left of an arrow: those that a first step may read before it sets them."""
    return {
        symbol(left) for left in re.findall(r"(?:^|\\\\)((?:(?!\\\\).)*?)\\leftarrow", latex, re.S)
    }


def run(latex: str, scope: dict[str, Any]) -> None:
    """Carry out the assignments in order, reading and writing ``scope``."""
    reader = _Reader(latex, scope.get)
    # Every branch of a `cases` is computed, and one that is not taken may divide by zero.
    with np.errstate(all="ignore"):
        while reader.next != _END:
            name = reader.symbol()
            reader.accept("&")
            reader.take(*_ASSIGN)
            scope[name] = reader.sum()
            if reader.next != _END:
                reader.take(r"\\", ",")
