"""Bare arrays: nests of gradients, SciPy's sparse gradients, and LBFGS run to convergence."""

from functools import partial
from itertools import cycle

import numpy as np

from benchmarks import Workload
from benchmarks.workloads import _steps, sparse
from benchmarks.workloads._steps import Step


def layers(arrays):
    pairs = zip(arrays[::2], arrays[1::2], strict=True)
    return {"params": {f"layer{at}": {"w": w, "b": b} for at, (w, b) in enumerate(pairs)}}


def our_nest(step, from_jax=False):
    import oarlock as ol

    optimizer, gradients = ol.optimizer.AdamW(parameters=layers(step.arrays(0))), step.arrays(1)
    if from_jax:
        import jax

        gradients = list(map(jax.numpy.array, gradients))
    return partial(optimizer.apply_gradients, layers(gradients))


def batches(height, width, count):
    """Return a table, and COO gradients for it."""
    from scipy.sparse import coo_array

    table, all_rows, values = sparse.data(height, width, count)
    columns = np.tile(np.arange(width), count)
    entries = [(values.ravel(), (rows.repeat(width), columns)) for rows in all_rows]
    return table, [coo_array(each, shape=table.shape) for each in entries]


def our_scipy(*sizes, kind):
    import oarlock as ol

    table, gradients = batches(*sizes)
    optimizer = ol.optimizer.Adam(parameters=table, lazy_mode=True)
    turns = cycle([gradient.asformat(kind) for gradient in gradients])
    return sparse.warmed(lambda: optimizer.apply_gradients(next(turns)))


def rosenbrock():
    from scipy.optimize import rosen, rosen_der

    return lambda x: (rosen(x), rosen_der(x)), np.tile([-1.2, 1.0], 500)


def logistic():
    """The scales of its features span two orders of magnitude."""
    random = np.random.default_rng(0)
    features = random.normal(size=(2000, 100))
    signs = np.sign(features @ random.normal(size=100) / 3 + random.normal(size=2000))
    rows = features * np.logspace(-2, 0, 100) * signs[:, None]

    def evaluate(w):
        losses = np.logaddexp(0, -(rows @ w))
        return losses.mean() + 1e-6 * w @ w / 2, np.expm1(-losses) @ rows / len(rows) + 1e-6 * w

    return evaluate, np.zeros(100)


def our_lbfgs(problem):
    import oarlock as ol

    evaluate, start = problem()
    limits = {"max_iter": 15000, "tolerance_grad": 1e-5, "tolerance_change": 0, "history_size": 10}

    def call():
        x = start.copy()
        optimizer = ol.optimizer.LBFGS(**limits, line_search_fn="strong_wolfe", parameters=x)
        optimizer.step(lambda: evaluate(x))

    return call


def scipy_lbfgs(problem):
    from scipy.optimize import minimize

    options = {"gtol": 1e-5, "ftol": 0, "maxcor": 10}
    return partial(minimize, *problem(), jac=True, method="L-BFGS-B", options=options)


_SMALL = (Step("AdamW", "300 small tensors"),)
_NEST = {"oarlock": our_nest, "oarlock pairs": _steps.ours_on_arrays, "optax": _steps.optax_step}
_FROM_JAX = {"oarlock": partial(our_nest, from_jax=True), "optax": _steps.optax_step}
_LBFGS = {"oarlock": our_lbfgs, "scipy": scipy_lbfgs}

WORKLOADS = [
    Workload("AdamW, a nest of 300 arrays", _NEST, _SMALL, {"oarlock pairs": 0.5}),
    Workload("AdamW, a nest of 300 JAX gradients", _FROM_JAX, _SMALL),
    *(
        Workload(
            f"Adam, lazy_mode, {kind.upper()}, 4096 of 1000000x64",
            {"oarlock": partial(our_scipy, kind=kind), "torch": sparse.with_torch},
            (10**6, 64, 4096),
        )
        for kind in ("csr", "coo")
    ),
    Workload("LBFGS, Rosenbrock, 1,000 weights", _LBFGS, (rosenbrock,)),
    Workload("LBFGS, logistic regression, 100 weights", _LBFGS, (logistic,)),
]
