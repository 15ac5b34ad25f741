"""A thousand steps of each scheduler, reading the rate after each."""

import importlib
from functools import partial

from benchmarks import Workload

STEPS = 1000
FOREVER = 10**9


def fade(epoch):
    return 1 - 1e-9


# Our arguments, which are Paddle's; then PyTorch's class and arguments, where it has one.
SCHEDULERS = {
    "CosineAnnealingDecay": ((0.1, FOREVER), "CosineAnnealingLR", (FOREVER,)),
    "CosineAnnealingWarmRestarts": ((0.1, 100, 2), "CosineAnnealingWarmRestarts", (100, 2)),
    "CyclicLR": ((0.1, 0.5, 100), "CyclicLR", (0.1, 0.5, 100)),
    "ExponentialDecay": ((0.1, 1 - 1e-9), "ExponentialLR", (1 - 1e-9,)),
    "InverseTimeDecay": ((0.1, 0.01), None, ()),
    "LambdaDecay": ((0.1, fade), "LambdaLR", (fade,)),
    "LinearLR": ((0.1, FOREVER), "LinearLR", (1 / 3, 1.0, FOREVER)),
    "LinearWarmup": ((0.1, FOREVER, 0.0, 0.1), None, ()),
    "MultiStepDecay": ((0.1, [30, 60, 90]), "MultiStepLR", ([30, 60, 90],)),
    "MultiplicativeDecay": ((0.1, fade), "MultiplicativeLR", (fade,)),
    "NaturalExpDecay": ((0.1, 1e-9), None, ()),
    "NoamDecay": ((512, 4000), None, ()),
    "OneCycleLR": ((0.1, FOREVER), "OneCycleLR", (0.1, FOREVER)),
    "PiecewiseDecay": (([30, 60, 90], [0.1, 0.01, 1e-3, 1e-4]), None, ()),
    "PolynomialDecay": ((0.1, FOREVER), "PolynomialLR", (FOREVER,)),
    "ReduceOnPlateau": ((0.1,), "ReduceLROnPlateau", ()),
    "StepDecay": ((0.1, 10**6), "StepLR", (10**6,)),
}


def run(name, step, read):
    if name == "ReduceOnPlateau":
        step = partial(step, 1.0)
    for _ in range(STEPS):
        step()
        read()


def paddle_style(library, name):
    kind = getattr(importlib.import_module(f"{library}.optimizer.lr"), name)

    def call():  # from epoch 0, since the cost of a step may depend on the epoch
        scheduler = kind(*SCHEDULERS[name][0])
        run(name, scheduler.step, scheduler)

    return call


def pytorch(name):
    import torch

    _, kind, arguments = SCHEDULERS[name]
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler = getattr(torch.optim.lr_scheduler, kind)(optimizer, *arguments)
    optimizer.step()
    return partial(run, name, scheduler.step, scheduler.get_last_lr)


WORKLOADS = [
    Workload(
        f"{name}, {STEPS:,} steps",
        {library: partial(paddle_style, library) for library in ("oarlock", "paddle")}
        | ({"torch": pytorch} if in_torch else {}),
        (name,),
    )
    for name, (_, in_torch, _) in SCHEDULERS.items()
]
