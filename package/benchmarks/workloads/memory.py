"""AdamW with compact state, and with an average of the weights."""

from functools import partial

import numpy as np

from benchmarks import Workload
from benchmarks.workloads import _steps
from benchmarks.workloads._steps import Step

FUSED = "torch fused float32"
SMALLEST = {"master_bits": 24, "moment_bits": 8}


def _in_torch(step, make, dtype):
    parameters = [tensor.requires_grad_() for tensor in _steps._tensors(step, 0, dtype)]
    call = make(parameters).step
    return _steps._stepping(step, parameters, lambda seed: _steps._tensors(step, seed, dtype), call)


def bitsandbytes(step):
    from bitsandbytes.optim import AdamW8bit

    return _in_torch(step, AdamW8bit, step.dtype)


def torchao(step):
    from torchao.optim import AdamW8bit

    return _in_torch(step, partial(AdamW8bit, bf16_stochastic_round=True), step.dtype)


def ours_in_torch(step):
    import oarlock.torch

    return _in_torch(step, partial(oarlock.torch.AdamW, **step.options), step.dtype)


def torch_with_average(step):
    import torch

    parameters = [tensor.requires_grad_() for tensor in _steps._tensors(step, 0, "float32")]
    optimizer = torch.optim.AdamW(parameters, fused=True)
    averages = [parameter.detach().clone() for parameter in parameters]

    @torch.no_grad()
    def call():
        optimizer.step()
        torch._foreach_lerp_(averages, parameters, 0.001)

    return _steps._stepping(step, parameters, lambda s: _steps._tensors(step, s, "float32"), call)


def bare_loop_with_average(step):
    """Read a gradient, and read and write four more arrays."""
    import numba

    @numba.njit(parallel=True)
    def loop(grad, weight, first, second, average):
        for index in numba.prange(len(grad)):
            weight[index] += grad[index]
            first[index] += grad[index]
            second[index] += grad[index]
            average[index] += grad[index]

    size = sum(map(np.prod, _steps.MODELS[step.model]))
    arrays = [np.random.default_rng(seed).random(size, np.float32) for seed in range(5)]
    return lambda: loop(*arrays)


def compact(model, note, dtype, options, target=None, more=None, ours=_steps.ours):
    setups = {"oarlock": ours, FUSED: partial(_steps.torch_step, mode="fused"), **(more or {})}
    step = Step("AdamW", model, dtype=dtype, options=options)
    return Workload(f"AdamW, {model}, {note}", setups, (step,), target)


EIGHT = "8-bit moments", "float32", {"moment_bits": 8}
LEAST = "bfloat16, 24-bit masters, 8-bit moments", "bfloat16", SMALLEST
PEERS = {"bitsandbytes": bitsandbytes, "torchao": torchao}

WORKLOADS = [
    compact("25M", *EIGHT, 1.5, PEERS),
    compact("25M", *LEAST, 1.5, PEERS),
    compact("25M", "8-bit moments, in PyTorch", *EIGHT[1:], 1.5, ours=ours_in_torch),
    compact("5M, ragged", *EIGHT),
    compact("300 small tensors", *EIGHT),
    compact("25M", "bfloat16, master weights", "bfloat16", {}),
    Workload(
        "AdamW, 25M, with an average",
        {
            "oarlock": _steps.ours,
            "torch fused": torch_with_average,
            "limit": bare_loop_with_average,
        },
        (Step("AdamW", "25M", options={"ema_decay": 0.999}),),
        {"fastest": 1.1, "limit": 0.9},
    ),
]
