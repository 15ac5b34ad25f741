r"""Parse a formula, as it is printed, to the trees that the doctests and the browser execute.

A formula is a list of assignments, `x \leftarrow ...` or `x = ...`, separated by `\\`. Whatever
this reader does not know is an error, so no part of a formula can go unchecked.
"""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

from doctests import trees
from doctests.trees import FormulaError, Program, Tree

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
_COMPARISONS = {"<": "<", ">": ">", "=": "==", r"\le": "<=", r"\ge": ">=", r"\ne": "!="}
_JOINTS = {r"\land": "and", r"\lor": "or"}
_DIVISIONS = {"/": "/", r"\bmod": "%"}
_FUNCTIONS = {
    r"\cos": "cos",
    r"\exp": "exp",
    r"\log": "log",
    r"\max": "max",
    r"\min": "min",
    r"\operatorname{clip}": "clip",
    r"\operatorname{sign}": "sign",
    # These take a whole tensor.
    r"\operatorname{colmean}": "column mean",
    r"\operatorname{mean}": "mean",
    r"\operatorname{ndim}": "ndim",
    r"\operatorname{rms}": "rms",
    r"\operatorname{rowmean}": "row mean",
    r"\operatorname{sum}": "total",
}
_BRACKETS = {
    "(": (")", None),
    "{": ("}", None),
    "[": ("]", None),  # around a condition, 1 if it holds
    "|": ("|", "abs"),
    r"\lvert": (r"\rvert", "abs"),
    r"\|": (r"\|", "norm"),
    r"\lVert": (r"\rVert", "norm"),
    r"\lfloor": (r"\rfloor", "floor"),
    r"\lceil": (r"\rceil", "ceil"),
}
_SERIES = {r"\sum": "sum", r"\prod": "product"}
_CONSTANTS = {r"\pi": math.pi, r"\text{otherwise}": 1.0}
_ASSIGN = (r"\leftarrow", "=")
_END = "end of formula"


def _tokens(latex: str) -> list[str]:
    return [*_TOKEN.findall(_LAYOUT.sub(" ", latex)), _END]


def _is_letter(token: str) -> bool:
    is_word = token.startswith((r"\mathtt", r"\mathrm"))
    return is_word or bool(re.fullmatch("[a-zA-Z]", token) or _GREEK.fullmatch(token))


class _Reader:
    """A recursive-descent parser.

    It is told which symbols are lists and which functions, since ``m_i`` may be an item or a name,
    and ``f(t)`` a call or a product.
    """

    def __init__(
        self, latex: str, lists: tuple[str, ...] = (), functions: tuple[str, ...] = ()
    ) -> None:
        self.tokens = _tokens(latex)
        self.at = 0
        self.lists = lists
        self.functions = functions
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

    def condition(self) -> Tree:
        tree = self.comparison()
        while joint := self.accept(*_JOINTS):
            tree = [_JOINTS[joint], tree, self.comparison()]
        return tree

    def comparison(self) -> Tree:
        if self.accept(r"\lnot"):
            return ["not", self.comparison()]
        tree = self.sum()
        sign = self.accept(*_COMPARISONS)
        return [_COMPARISONS[sign], tree, self.sum()] if sign else tree

    def sum(self) -> Tree:
        tree = ["negative", self.product()] if self.accept("-") else self.product()
        while sign := self.accept("+", "-"):
            tree = [sign, tree, self.product()]
        return tree

    def product(self) -> Tree:
        tree = self.power()
        while True:
            if sign := self.accept(*_DIVISIONS):
                tree = [_DIVISIONS[sign], tree, self.power()]
                if self.at_factor():
                    raise FormulaError(rf"a {sign} b c is ambiguous: use brackets or \frac")
            elif self.accept(r"\cdot", r"\odot") or self.at_factor():
                tree = ["*", tree, self.power()]
            else:
                return tree

    def at_factor(self) -> bool:
        token = self.next
        openers = (*_BRACKETS, *_FUNCTIONS, *_SERIES, *_ACCENTS, r"\pi", r"\frac", r"\sqrt")
        opens = token in (*openers, r"\begin{cases}") or _is_letter(token) or token[0].isdigit()
        return opens and [token] != self.closers[-1:]

    def power(self) -> Tree:
        tree = self.factor()
        return ["**", tree, self.script()] if self.accept("^") else tree

    def script(self) -> Tree:
        if self.next[0].isdigit() and len(self.next) > 1:
            raise FormulaError(f"^{self.next} raises its first digit alone: use braces")
        return self.factor()

    def factor(self) -> Tree:
        if _is_letter(self.next) or self.next in _ACCENTS:
            return self.variable()
        token = self.take()
        if token in _BRACKETS:
            closer, function = _BRACKETS[token]
            self.closers.append(closer)
            tree = self.condition()
            self.take(self.closers.pop())
            return [function, tree] if function else tree
        if token in _FUNCTIONS:
            return [_FUNCTIONS[token], *self.arguments()]
        if token in _SERIES:
            return self.series(_SERIES[token])
        if token == r"\frac":
            return ["/", self.factor(), self.factor()]
        if token == r"\sqrt":
            return ["sqrt", self.factor()]
        if token == r"\begin{cases}":
            return self.cases()
        if token == r"\infty":  # which JSON has no number for
            return ["infinity"]
        if token in _CONSTANTS or token[0].isdigit():
            return float(_CONSTANTS.get(token, token))
        raise FormulaError(f"cannot evaluate {token}")

    def arguments(self) -> list[Tree]:
        self.take("(")
        found = [self.sum()]
        while self.take(",", ")") == ",":
            found.append(self.sum())
        return found

    def variable(self) -> Tree:
        if self.next in self.lists:
            name = self.take()
            self.take("_")
            return ["item", name, self.factor()]
        name = self.symbol()
        return ["call", name, *self.arguments()] if name in self.functions else name

    def series(self, kind: str) -> Tree:
        r"""Read ``_{i=1}^{n} term``, or ``_i term`` where ``i`` runs over a list."""
        self.take("_")
        if not self.accept("{"):
            index = self.take()
            items = next(token for token in self.tokens[self.at :] if token in self.lists)
            return [kind, index, 0, ["-", ["length", items], 1], self.product()]
        index = self.take()
        self.take("=")
        first = self.sum()
        self.take("}")
        self.take("^")
        return [kind, index, first, self.script(), self.product()]

    def cases(self) -> Tree:
        if self.accept(r"\end{cases}"):
            return ["undefined"]
        value = self.sum()
        self.take("&")
        self.accept(r"\text{if }")
        condition = self.condition()
        self.accept(r"\\")
        return ["if", condition, value, self.cases()]

    def program(self) -> Program:
        assignments = []
        while self.next != _END:
            name = self.symbol()
            self.accept("&")
            self.take(*_ASSIGN)
            assignments.append((name, self.sum()))
            if self.next != _END:
                self.take(r"\\", ",")
        return assignments


def symbol(latex: str) -> str:
    r"""Spell a symbol as :func:`run` does, so that ``\beta_{1}`` and ``\beta_1`` are one."""
    return _Reader(latex).symbol()


def assigned(latex: str) -> set[str]:
    """The symbols on the left of an arrow: those that a first step may read before it sets them."""
    return {
        symbol(left) for left in re.findall(r"(?:^|\\\\)((?:(?!\\\\).)*?)\\leftarrow", latex, re.S)
    }


@functools.cache
def _parse(latex: str, lists: tuple[str, ...], functions: tuple[str, ...]) -> Program:
    return _Reader(latex, lists, functions).program()


def parse(latex: str, scope: Mapping[str, Any]) -> Program:
    """The formula's assignments. ``scope`` shows which symbols are lists or functions."""
    lists = tuple(name for name, value in scope.items() if isinstance(value, list))
    functions = tuple(name for name, value in scope.items() if callable(value))
    return _parse(latex, lists, functions)


def run(latex: str, scope: dict[str, Any]) -> None:
    """Carry out the assignments in order, reading and writing ``scope``."""
    trees.run(parse(latex, scope), scope)
