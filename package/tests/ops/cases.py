"""Every differentiable operation, each with its definition in plain NumPy."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import oarlock as ol
from oarlock.nn import functional as F

FLOATS = ["float64", "float32", "float16", "bfloat16"]


@dataclass
class Case:
    function: Any
    reference: Any
    shapes: tuple = ((3, 4),)
    positive: bool = False

    def inputs(self, dtype):
        """Return values that stay clear of zero, where several functions have a kink or a pole."""
        draws = np.random.default_rng(1)
        signs = [1.0] if self.positive else [-1.0, 1.0]
        values = [draws.uniform(0.3, 2, s) * draws.choice(signs, s) for s in self.shapes]
        return [np.asarray(value).astype(dtype) for value in values]


def same(function, *shapes, positive=False):
    """A case that is spelled the same for Tensors and for NumPy arrays."""
    return Case(function, function, shapes or ((3, 4),), positive)


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def embed(sparse, padding_idx=None):
    def function(table):
        layer = ol.nn.Embedding(5, 3, padding_idx, sparse=sparse)
        vars(layer)["weight"] = table
        return layer(IDS)

    return Case(function, lambda t: t[IDS] * (np.array(IDS) != padding_idx)[..., None], ((5, 3),))


def linear(x, weight, bias):
    layer = ol.nn.Linear(4, 2)
    vars(layer).update(weight=weight, bias=bias)
    return layer(x)


def entropy(target, combine, shape=(3, 4), label=None, **options):
    """A cross-entropy against the probabilities ``target``, whose rows ``combine`` reduces."""
    axis = options.get("axis", -1)
    return Case(
        lambda x: F.cross_entropy(x, LABELS if label is None else label, **options),
        lambda x: combine(-(target * np.log(softmax(x, axis))).sum(axis)),
        (shape,),
    )


IDS, LABELS, WEIGHTS = [[1, 4], [1, 0]], [2, 0, 3], np.array([1.0, 2.0, 0.5, 4.0])
HOT, KEPT = np.eye(4)[LABELS], np.array([[1], [0], [1]])
GRID = [[2, 0], [1, 1], [3, 0]]

CASES = {
    "add": same(lambda x, y: x + y, (3, 4), (4,)),
    "subtract": same(lambda x, y: x - y, (3, 1), (2, 1, 4)),
    "multiply": same(lambda x, y: x * y, (3, 4), ()),
    "divide": same(lambda x, y: x / y, (3, 4), (3, 1)),
    "pow": same(lambda x, y: x**y, (3, 4), (4,), positive=True),
    "square": same(lambda x: x**2),
    "power of a number": same(lambda x: 2**x),
    "number minus": same(lambda x: 1 - x),
    "number over": same(lambda x: 3 / x),
    "negative": same(lambda x: -x),
    "used twice": same(lambda x: x * x),
    "exp": Case(ol.exp, np.exp),
    "log": Case(ol.log, np.log, positive=True),
    "sqrt": Case(ol.sqrt, np.sqrt, positive=True),
    "abs": Case(ol.abs, np.abs),
    "tanh": Case(ol.tanh, np.tanh),
    "sum": same(lambda x: x.sum()),
    "sum of axes": same(lambda x: x.sum((2, 0)), (2, 3, 4)),
    "mean": same(lambda x: x.mean()),
    "mean, kept": Case(lambda x: ol.mean(x, -1, True), lambda x: x.mean(-1, keepdims=True)),
    "reshape": Case(lambda x: ol.reshape(x, [0, -1, 2]), lambda x: x.reshape(3, 2, 2)),
    "transpose": same(lambda x: x.transpose([1, 2, 0]), (2, 3, 4)),
    "concat": Case(
        lambda x, y: ol.concat([x, y, x], -1), lambda x, y: np.hstack([x, y, x]), ((3, 4), (3, 1))
    ),
    "cast": same(lambda x: x.astype("float64")),
    "clone": Case(lambda x: x.clone(), np.copy),
    "slice": same(lambda x: x[1:, None, ::-2]),
    "element": same(lambda x: x[-1, 2]),
    "repeated rows": same(lambda x: x[[0, 2, 0]]),
    "paired indices": same(lambda x: x[[0, 2, 0], [1, 3, 1]]),
    "mask": same(lambda x: x[x > 0]),
    "matmul": same(lambda x, y: x @ y, (3, 4), (4, 2)),
    "matmul, transposed": Case(
        lambda x, y: ol.matmul(x, y, True, True), lambda x, y: x.T @ y.T, ((4, 3), (2, 4))
    ),
    "dot": same(lambda x, y: x @ y, (4,), (4,)),
    "vector by matrix": same(lambda x, y: x @ y, (4,), (4, 2)),
    "stack by vector": same(lambda x, y: x @ y, (2, 3, 4), (4,)),
    "vector by stack": same(lambda x, y: x @ y, (4,), (2, 4, 3)),
    "stack by matrix": same(lambda x, y: x @ y, (2, 3, 4), (4, 2)),
    "stack by stack": same(lambda x, y: x @ y, (2, 1, 3, 2), (3, 2, 2)),
    "matmul_with_flatten": Case(
        lambda x, y: ol.matmul_with_flatten(x, y, 1, 2),
        lambda x, y: x.reshape(2, 6) @ y.reshape(6, 2),
        ((2, 2, 3), (3, 2, 2)),
    ),
    "relu": Case(F.relu, lambda x: np.maximum(x, 0)),
    "sigmoid": Case(F.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "softmax": Case(lambda x: F.softmax(x, 0), lambda x: softmax(x, 0)),
    "linear": Case(linear, lambda x, w, b: x @ w + b, ((3, 4), (4, 2), (2,))),
    "linear of a stack": Case(linear, lambda x, w, b: x @ w + b, ((2, 3, 4), (4, 2), (2,))),
    "linear of a row": Case(linear, lambda x, w, b: x @ w + b, ((4,), (4, 2), (2,))),
    "embedding": embed(False),
    "sparse embedding": embed(True),
    "padded embedding": embed(True, 1),
    "mse_loss": Case(F.mse_loss, lambda x, y: ((x - y) ** 2).mean(), ((3, 4), (3, 4))),
    "cross_entropy": entropy(HOT, np.mean),
    "cross_entropy, sum": entropy(HOT, np.sum, reduction="sum"),
    "cross_entropy, column": entropy(HOT, np.vstack, label=[[2], [0], [3]], reduction="none"),
    "cross_entropy, ignored": entropy(HOT * KEPT, lambda r: r.sum() / 2, ignore_index=0),
    "cross_entropy, smoothed": entropy(
        (0.8 * HOT + 0.05) * KEPT, lambda r: r.sum() / 2, ignore_index=0, label_smoothing=0.2
    ),
    "cross_entropy, weighted": entropy(
        HOT, lambda r: np.average(r, weights=WEIGHTS[LABELS]), weight=WEIGHTS.tolist()
    ),
    "cross_entropy, axis": entropy(
        np.eye(4)[GRID].swapaxes(1, 2), np.array, (3, 4, 2), GRID, axis=1, reduction="none"
    ),
    "cross_entropy, soft": Case(
        lambda x, p: F.cross_entropy(x, p, soft_label=True),
        lambda x, p: -(p * np.log(softmax(x))).sum() / 3,
        ((3, 4), (3, 4)),
        positive=True,
    ),
    "cross_entropy of probabilities": Case(
        lambda p: F.cross_entropy(p, LABELS, use_softmax=False),
        lambda p: -(HOT * np.log(p)).sum() / 3,
        positive=True,
    ),
}
