"""Each operation of the tensor API on float32, with its gradient where it has one."""

import importlib
from functools import partial

import numpy as np

from benchmarks import Workload

SHAPES = [(32, 100), (1000, 777)]
#: Rows this short fill no vector.
NARROW = (50000, 10)
FUSED = ("sigmoid", "softmax", "mse_loss", "cross_entropy")


def _cast(library, x, y, labels):
    return x.to(library.float64) if library.__name__ == "torch" else library.cast(x, "float64")


def _transpose(library, x, y, labels):
    return x.permute(1, 0) if library.__name__ == "torch" else library.transpose(x, [1, 0])


def _unary(name):
    return lambda library, x, y, labels: getattr(library, name)(x)


def _activation(name, *arguments):
    return lambda library, x, y, labels: getattr(library.nn.functional, name)(x, *arguments)


DIFFERENTIABLE = {
    "x * y + y": lambda library, x, y, labels: x * y + y,
    **{name: _unary(name) for name in ("exp", "log", "sqrt", "abs", "tanh", "sum", "mean")},
    "x ** 3": lambda library, x, y, labels: x**3,
    "x.sum(0)": lambda library, x, y, labels: x.sum(0),
    "x[i]": lambda library, x, y, labels: x[labels],
    "relu": _activation("relu"),
    "sigmoid": _activation("sigmoid"),
    "softmax": _activation("softmax", -1),
    "mse_loss": lambda library, x, y, labels: library.nn.functional.mse_loss(x, y),
    "cross_entropy": lambda library, x, y, labels: library.nn.functional.cross_entropy(x, labels),
    "reshape": lambda library, x, y, labels: library.reshape(x, [-1]),
    "transpose": _transpose,
    "concat": lambda library, x, y, labels: library.concat([x, y]),
    "cast": _cast,
}


def differentiating(name, operation, shape):
    library, random = importlib.import_module(name), np.random.default_rng(0)
    tensor = library.tensor if name == "torch" else library.to_tensor
    x, y = (tensor(random.random(shape, np.float32) + 0.5) for _ in range(2))
    labels = tensor(random.integers(min(shape), size=shape[0]))
    if name == "torch":
        x.requires_grad_()
    else:
        x.stop_gradient = False
    forward = partial(DIFFERENTIABLE[operation], library, x, y, labels)
    seed = tensor(forward().detach().numpy().copy())
    clear = (
        partial(x.clear_gradient, False) if name != "torch" else partial(setattr, x, "grad", None)
    )

    def call():
        forward().backward(seed)
        clear()

    return call


def jax_differentiating(operation, shape):
    import jax
    import optax
    from jax import numpy as jnp

    function = {
        "x * y + y": lambda x, y, labels: x * y + y,
        "x ** 3": lambda x, y, labels: x**3,
        "x.sum(0)": lambda x, y, labels: x.sum(0),
        "x[i]": lambda x, y, labels: x[labels],
        "mse_loss": lambda x, y, labels: jnp.square(x - y).mean(),
        "cross_entropy": lambda x, y, labels: optax.softmax_cross_entropy_with_integer_labels(
            x, labels
        ).mean(),
        "reshape": lambda x, y, labels: x.reshape(-1),
        "concat": lambda x, y, labels: jnp.concatenate([x, y]),
        "cast": lambda x, y, labels: x.astype("float64"),
    }.get(operation)
    if function is None:
        unary = getattr(jnp, operation, None) or getattr(jax.nn, operation)

        def function(x, y, labels):
            return unary(x)

    @jax.jit
    def both(x, y, labels, seed):
        result, pull_back = jax.vjp(lambda x: function(x, y, labels), x)
        return result, pull_back(seed)

    jax.config.update("jax_enable_x64", operation == "cast")
    random = np.random.default_rng(0)
    x, y = (jnp.array(random.random(shape, np.float32) + 0.5) for _ in range(2))
    labels = jnp.array(random.integers(min(shape), size=shape[0]))
    seed = function(x, y, labels)
    return lambda: jax.block_until_ready(both(x, y, labels, seed))


def numpy_drawing(function, shape):
    random = np.random.default_rng(0)
    if function == "randint":
        return partial(random.integers, 0, 1000, shape)
    return partial(
        random.random if function == "rand" else random.standard_normal, shape, np.float32
    )


def drawing(name, function, shape):
    library = importlib.import_module(name)
    return partial(getattr(library, function), *((0, 1000) if function == "randint" else ()), shape)


def setups(setup):
    others = {"numpy": numpy_drawing} if setup is drawing else {"jax": jax_differentiating}
    return {name: partial(setup, name) for name in ("oarlock", "torch", "paddle")} | others


def workload(setup, name, shape):
    note = ", with gradient" if setup is differentiating else ""
    target = {"torch": 1.5 if name in FUSED and shape == SHAPES[1] else 1}
    return Workload(f"{name}{note}, {shape[0]}x{shape[1]}", setups(setup), (name, shape), target)


WORKLOADS = [
    *(workload(differentiating, name, shape) for name in DIFFERENTIABLE for shape in SHAPES),
    *(workload(differentiating, name, NARROW) for name in ("softmax", "cross_entropy", "x.sum(0)")),
    *(workload(drawing, name, shape) for name in ("rand", "randn", "randint") for shape in SHAPES),
]
