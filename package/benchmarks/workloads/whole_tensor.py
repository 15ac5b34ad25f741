"""The optimizers whose step depends on whole tensors: Lamb, Adafactor, Prodigy, Muon and LBFGS."""

from functools import partial

import numpy as np

from benchmarks import Workload
from benchmarks.workloads import _steps
from benchmarks.workloads._steps import Step

MATRICES = {
    "20 of 64x64": [(64, 64)] * 20,
    "4 of 512x512": [(512, 512)] * 4,
    "a transformer block of width 512": [(512, 1536), (512, 512), (512, 2048), (2048, 512)],
    "333x1001 and 777x129": [(333, 1001), (777, 129)],
}


def _normal(shapes, seed):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def our_muon(shapes):
    import oarlock as ol

    parameters = [ol.Parameter(weight) for weight in _normal(shapes, 0)]
    for parameter, gradient in zip(parameters, _normal(shapes, 1), strict=True):
        parameter.grad = gradient
    return ol.optimizer.Muon(parameters=parameters).step


def torch_muon(shapes):
    import torch

    parameters = [torch.from_numpy(weight).requires_grad_() for weight in _normal(shapes, 0)]
    for parameter, gradient in zip(parameters, _normal(shapes, 1), strict=True):
        parameter.grad = torch.from_numpy(gradient)
    return torch.optim.Muon(parameters).step


def optax_muon(shapes):
    import optax

    rule = optax.contrib.muon(1e-3, weight_decay=0.1)
    return _steps.jitted_rule(rule, _normal(shapes, 0), _normal(shapes, 1))


def their_prodigy(step):
    import prodigyopt

    return _steps.torch_optimizer(step, prodigyopt.Prodigy).step


def optax_prodigy(step):
    import optax

    return _steps.jitted_rule(optax.contrib.prodigy(), step.arrays(0), step.arrays(1))


def _quadratic(size):
    return _normal([size], 0)[0], np.geomspace(1e-4, 1, size, dtype=np.float32)


def _solving(size, iterations, search, make, wrap):
    """Return a call that runs a new LBFGS on a quadratic, whose closure costs next to nothing."""
    start, curvature = _quadratic(size)
    weights = start.copy()

    def call():
        weights[...] = start
        parameter, optimizer = make(weights)

        def closure():
            gradient = curvature * weights
            parameter.grad = wrap(gradient)
            return float(np.einsum("i,i", gradient, weights)) / 2

        limits = {"max_iter": iterations, "max_eval": 10 * iterations}
        optimizer(**limits, line_search_fn=search, tolerance_grad=0, tolerance_change=0).step(
            closure
        )

    return call


def our_lbfgs(*case):
    import oarlock as ol

    def make(weights):
        parameter = ol.Parameter(weights)
        return parameter, partial(ol.optimizer.LBFGS, parameters=[parameter])

    return _solving(*case, make, np.asarray)


def torch_lbfgs(*case):
    import torch

    def make(weights):
        parameter = torch.from_numpy(weights).requires_grad_()
        return parameter, partial(torch.optim.LBFGS, [parameter])

    return _solving(*case, make, torch.from_numpy)


def scipy_lbfgs(size, iterations, search):
    """It always searches, and computes in float64."""
    from scipy.optimize import minimize

    start, curvature = _quadratic(size)

    def objective(x):
        gradient = curvature * x
        return np.einsum("i,i", gradient, x) / 2, gradient

    options = {"maxiter": iterations, "maxcor": iterations, "ftol": 0, "gtol": 0}
    return partial(minimize, objective, start, jac=True, method="L-BFGS-B", options=options)


def optax_lbfgs(size, iterations, search):
    """The whole solve, the loss included, in one compiled call."""
    import jax
    import optax

    start, curvature = map(jax.numpy.array, _quadratic(size))
    solver = optax.lbfgs(memory_size=iterations, **({} if search else {"linesearch": None}))

    def loss(x):
        return (curvature * x) @ x / 2

    def iterate(_, carried):
        x, state = carried
        if search:
            value, gradient = optax.value_and_grad_from_state(loss)(x, state=state)
        else:
            value, gradient = jax.value_and_grad(loss)(x)
        extra = {"value": value, "grad": gradient, "value_fn": loss}
        change, state = solver.update(gradient, state, x, **extra)
        return optax.apply_updates(x, change), state

    solve = jax.jit(lambda x: jax.lax.fori_loop(0, iterations, iterate, (x, solver.init(x)))[0])
    return lambda: solve(start).block_until_ready()


#: These rules' steps grow with the weights. On a constant gradient, a usual rate would overflow.
_STEADY = 1e-7
_LAMB = {"oarlock": _steps.ours, "optax": _steps.optax_step, "paddle": _steps.paddle_step}
_ADAFACTOR = {"oarlock": _steps.ours, "optax": _steps.optax_step} | {
    f"torch {mode}": partial(_steps.torch_step, mode=mode) for mode in ("single", "foreach")
}
_PRODIGY = {"oarlock": _steps.ours, "prodigyopt": their_prodigy, "optax": optax_prodigy}
_MUON = {"oarlock": our_muon, "torch": torch_muon, "optax": optax_muon}
_LBFGS = {"oarlock": our_lbfgs, "torch": torch_lbfgs, "optax": optax_lbfgs, "scipy": scipy_lbfgs}

WORKLOADS = [
    *(Workload(f"Lamb, {model}", _LAMB, (Step("Lamb", model),), 1) for model in ("tiny", "25M")),
    Workload("Adafactor, tiny", _ADAFACTOR, (Step("Adafactor", "tiny", rate=_STEADY),)),
    Workload(
        "Adafactor, 25M",
        _ADAFACTOR,
        (Step("Adafactor", "25M"),),
        {"torch single": 8, "torch foreach": 8},
    ),
    Workload("Prodigy, tiny", _PRODIGY, (Step("Prodigy", "tiny", rate=_STEADY),)),
    Workload("Prodigy, 25M", _PRODIGY, (Step("Prodigy", "25M"),), {"prodigyopt": 3}),
    *(Workload(f"Muon, {name}", _MUON, (shapes,), 1) for name, shapes in MATRICES.items()),
    Workload("LBFGS, 1,000 weights, 100 iterations", _LBFGS, (1000, 100, "strong_wolfe"), 1),
    Workload("LBFGS, 100,000 weights, 50 iterations", _LBFGS, (10**5, 50, "strong_wolfe"), 1),
    Workload("LBFGS, 2M weights, 20 iterations, no search", _LBFGS, (2 * 10**6, 20, None), 1),
]
