"""Whole training steps of a perceptron: forward, cross-entropy, backward and AdamW."""

import importlib
from itertools import cycle, pairwise

import numpy as np

from benchmarks import Workload

BATCHES = 64
RATE = 1e-4


def batches(widths, batch_size):
    """Random labels on several batches, so that the gradients do not die away while timing."""
    draws = np.random.default_rng(0)
    inputs = draws.standard_normal((BATCHES, batch_size, widths[0]), np.float32)
    return list(zip(inputs, draws.integers(widths[-1], size=(BATCHES, batch_size)), strict=True))


def perceptron(nn, widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def eager(library, to_tensor, make_optimizer, clear, widths, batch_size):
    model = perceptron(library.nn, widths)
    optimizer = make_optimizer(model.parameters())
    data = cycle([tuple(map(to_tensor, batch)) for batch in batches(widths, batch_size)])
    cross_entropy, clear_grad = library.nn.functional.cross_entropy, getattr(optimizer, clear)

    def step():
        x, labels = next(data)
        cross_entropy(model(x), labels).backward()
        optimizer.step()
        clear_grad()

    return step


def paddle_style(name):
    def setup(*args):
        library = importlib.import_module(name)

        def adamw(parameters):
            return library.optimizer.AdamW(RATE, parameters=parameters)

        return eager(library, library.to_tensor, adamw, "clear_grad", *args)

    return setup


def torch_eager(*args):
    import torch

    def adamw(parameters):
        return torch.optim.AdamW(parameters, RATE, fused=True)

    return eager(torch, torch.from_numpy, adamw, "zero_grad", *args)


def static(widths, batch_size):
    import oarlock as ol

    with ol.static.program_guard(program := ol.static.Program()):
        scores = perceptron(ol.nn, widths)(ol.static.data("x", [None, widths[0]]))
        loss = ol.nn.functional.cross_entropy(scores, ol.static.data("labels", [None], "int64"))
        ol.optimizer.AdamW(RATE).minimize(loss)
    feeds = cycle([{"x": x, "labels": labels} for x, labels in batches(widths, batch_size)])
    executor = ol.static.Executor()
    return lambda: executor.run(program, next(feeds), [loss])


EAGER = {
    "oarlock": paddle_style("oarlock"),
    "torch fused": torch_eager,
    "paddle": paddle_style("paddle"),
}
STATIC = EAGER | {"oarlock": static, "oarlock eager": EAGER["oarlock"]}
MODELS = [((64, 128, 10), 32, 2), ((784, 1024, 1024, 10), 128, 1.4)]

WORKLOADS = [
    Workload(
        f"MLP train step{mode}, {'-'.join(map(str, widths))}, batch {batch_size}",
        setups,
        (widths, batch_size),
        {"fastest": target, **also},
    )
    for widths, batch_size, target in MODELS
    for mode, setups, also in [("", EAGER, {}), (", static", STATIC, {"oarlock eager": 1})]
]
