"""Execute expression trees in float64, element by element, as `trees.js` does in the browser.

A tree is plain JSON: a number, the name of a symbol, or a list of an operation and its operands.
"""

import ast
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

Tree = float | str | list["Tree"]
#: Assignments in order, each a symbol and its new value.
Program = list[tuple[str, Tree]]

OPERATIONS = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "%": np.mod,
    "**": np.power,
    "<": np.less,
    ">": np.greater,
    "==": np.equal,
    "!=": np.not_equal,
    "<=": np.less_equal,
    ">=": np.greater_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "if": np.where,
    "undefined": lambda: np.nan,
    "infinity": lambda: np.inf,
    "negative": np.negative,
    "abs": np.abs,
    "ceil": np.ceil,
    "clip": np.clip,
    "cos": np.cos,
    "exp": np.exp,
    "floor": np.floor,
    "log": np.log,
    "max": lambda *values: functools.reduce(np.maximum, values),
    "min": lambda *values: functools.reduce(np.minimum, values),
    "norm": np.linalg.norm,
    "sign": np.sign,
    "sqrt": np.sqrt,
    "total": np.sum,
    "mean": np.mean,
    "row mean": lambda values: np.mean(values, -1, keepdims=True),
    "column mean": lambda values: np.mean(values, -2, keepdims=True) if values.ndim > 1 else values,
    "ndim": np.ndim,
    "rms": lambda values: np.sqrt(np.mean(np.square(values))),
}
_SERIES = {"sum": (np.add, 0.0), "product": (np.multiply, 1.0)}
_PYTHON_OPERATORS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Mod: "%",
    ast.Pow: "**",
}


class FormulaError(ValueError):
    """The formula cannot be read, or uses a symbol that nothing defines."""


def _value(tree: Tree, scope: Mapping[str, Any]) -> Any:
    match tree:
        case str(name):
            if scope.get(name) is None:
                raise FormulaError(f"{name} is neither assigned nor the symbol of a parameter")
            return scope[name]
        case ["default", name, value]:
            return evaluate(value, scope) if scope.get(name) is None else scope[name]
        case ["length", name]:
            return len(scope[name])
        case ["item", name, index]:
            return scope[name][int(evaluate(index, scope))]
        case ["call", name, argument]:
            return scope[name](evaluate(argument, scope))
        case ["sum" | "product" as kind, index, first, last, term]:
            combine, empty = _SERIES[kind]
            indices = range(int(evaluate(first, scope)), int(evaluate(last, scope)) + 1)
            terms = (evaluate(term, {**scope, index: each}) for each in indices)
            return functools.reduce(combine, terms, empty)
        case [operation, *operands]:
            return OPERATIONS[operation](*(evaluate(each, scope) for each in operands))
    return tree


def evaluate(tree: Tree, scope: Mapping[str, Any]) -> Any:
    """The value of a tree. A condition is 1 where it holds, and otherwise 0."""
    return np.float64(_value(tree, scope))


def run(program: Program, scope: dict[str, Any]) -> None:
    """Carry out the assignments in order, reading and writing ``scope``."""
    # Both branches of an `if` are computed, and the one that is not taken may divide by zero.
    with np.errstate(all="ignore"):
        for name, tree in program:
            scope[name] = evaluate(tree, scope)


def _from_node(node: ast.expr) -> Tree:
    match node:
        case ast.Constant(int(number) | float(number)):
            return number
        case ast.Name(name):
            return name
        case ast.UnaryOp(ast.USub(), operand):
            return ["negative", _from_node(operand)]
        case ast.BinOp(left, operator, right) if type(operator) in _PYTHON_OPERATORS:
            return [_PYTHON_OPERATORS[type(operator)], _from_node(left), _from_node(right)]
        case ast.Call(ast.Name("abs" | "max" | "min" as function), arguments, []):
            return [function, *map(_from_node, arguments)]
    raise FormulaError(f"cannot evaluate {ast.unparse(node)}")


def from_python(source: str) -> Tree:
    """The tree of an arithmetic expression in Python."""
    return _from_node(ast.parse(source, mode="eval").body)
