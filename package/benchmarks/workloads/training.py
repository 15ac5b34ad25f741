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


def jitted_jax(widths, batch_size):
    """The whole step in one compiled call, with its weights and state donated."""
    import jax
    import optax

    draws, rule = np.random.default_rng(0), optax.adamw(RATE)
    weights = [
        (draws.standard_normal(pair, np.float32) / pair[0] ** 0.5, np.zeros(pair[1], np.float32))
        for pair in pairwise(widths)
    ]
    weights = jax.tree.map(jax.numpy.array, weights)
    data = cycle(jax.tree.map(jax.numpy.array, batches(widths, batch_size)))

    def loss_of(weights, x, labels):
        for weight, bias in weights[:-1]:
            x = jax.nn.relu(x @ weight + bias)
        scores = x @ weights[-1][0] + weights[-1][1]
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()

    def update(carried, x, labels):
        weights, state = carried
        loss, gradients = jax.value_and_grad(loss_of)(weights, x, labels)
        changes, state = rule.update(gradients, state, weights)
        return (optax.apply_updates(weights, changes), state), loss

    compiled, box = jax.jit(update, donate_argnums=0), [(weights, rule.init(weights))]

    def step():
        box[0], loss = compiled(box[0], *next(data))
        loss.block_until_ready()

    return step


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
    "jax": jitted_jax,
}
STATIC = EAGER | {"oarlock": static}
MODELS = [
    ((64, 128, 10), 32, 2),
    ((256, 512, 512, 1000), 16, 1.5),
    ((784, 1024, 1024, 10), 128, 1.1),
]

WORKLOADS = [
    Workload(
        f"MLP train step{mode}, {'-'.join(map(str, widths))}, batch {batch_size}",
        setups,
        (widths, batch_size),
        target if mode else None,
    )
    for widths, batch_size, target in MODELS
    for mode, setups in [("", EAGER), (", static", STATIC)]
]
