"""One call of the in-place functions, on state that the caller keeps."""

import numpy as np

from benchmarks import Workload
from benchmarks.workloads import _steps


def _arrays(size):
    return [np.random.default_rng(seed).random(size, np.float32) for seed in range(4)]


def ours(name, size):
    from oarlock.optimizer import functional

    function, (param, grad, first, second) = getattr(functional, name), _arrays(size)
    return lambda: function(param, grad, moment1=first, moment2=second, step=10)


def torch_fused(name, size):
    import torch
    from torch.optim.adam import adam
    from torch.optim.adamw import adamw

    function, decay = (adam, 0.0) if name == "adam_" else (adamw, 0.01)
    lists = [[torch.from_numpy(array)] for array in _arrays(size)] + [[], [torch.tensor(10.0)]]
    options = {"beta1": 0.9, "beta2": 0.999, "lr": 1e-3, "eps": 1e-8, "weight_decay": decay}
    return lambda: function(*lists, fused=True, amsgrad=False, maximize=False, **options)


def with_optax(name, size):
    import optax

    param, grad, *_ = _arrays(size)
    return _steps.jitted_rule(getattr(optax, name.rstrip("_"))(1e-3), [param], [grad])


SETUPS = {"oarlock": ours, "torch fused": torch_fused, "optax": with_optax}
WORKLOADS = [
    Workload(f"{name}, {size:,} elements", SETUPS, (name, size))
    for name in ("adam_", "adamw_")
    for size in (1000, 1_000_000)
]
