"""An AdamW step under each library's GradScaler."""

from benchmarks import Workload
from benchmarks.workloads._steps import Step

# At a scale of 1 the same gradients serve every step, though torch unscales them in place.
_NEVER = 10**9


def _stepping(scaler, optimizer):
    def call():
        scaler.step(optimizer)
        scaler.update()

    return call


def ours(step):
    import oarlock as ol

    parameters = [ol.Parameter(weight) for weight in step.arrays(0)]
    for parameter, gradient in zip(parameters, step.arrays(1), strict=True):
        parameter.grad = gradient
    scaler = ol.amp.GradScaler(init_loss_scaling=1, incr_every_n_steps=_NEVER)
    return _stepping(scaler, ol.optimizer.AdamW(parameters=parameters))


def with_torch(step):
    import torch

    parameters = [torch.from_numpy(weight).requires_grad_() for weight in step.arrays(0)]
    for parameter, gradient in zip(parameters, step.arrays(1), strict=True):
        parameter.grad = torch.from_numpy(gradient)
    scaler = torch.amp.GradScaler("cpu", 1.0, growth_interval=_NEVER)
    scaler.scale(torch.ones(()))  # which makes its state
    return _stepping(scaler, torch.optim.AdamW(parameters, fused=True))


_SETUPS = {"oarlock": ours, "torch fused": with_torch}
WORKLOADS = [
    Workload(f"GradScaler + AdamW, {model}", _SETUPS, (Step("AdamW", model),))
    for model in ("tiny", "25M")
]
