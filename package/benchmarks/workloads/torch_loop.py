"""The step on torch's tensors inside a training loop: each follows a forward and a backward pass.

So the gradients are new tensors, the caches are cold and torch's threads are awake. Only the step
is timed.
"""

from functools import partial

from benchmarks import Workload
from benchmarks.workloads._steps import deepspeed_optimizer

#: The width and number of residual blocks, each of one weight and one bias.
MODELS = {"300 small tensors": (32, 150), "1M": (512, 4), "25M": (1024, 24)}
UNFUSED = {"RMSProp": "RMSprop", "Adamax": "Adamax"}
_FUSED = {"fused": {"fused": True}}
_UNFUSED = {"plain": {"foreach": False}, "foreach": {"foreach": True}}
#: The other classes of oarlock.torch that torch has too, and torch's fastest forms of each.
FRONTS = dict.fromkeys(["SGD", "Adagrad"], _FUSED) | dict.fromkeys(
    ["Adadelta", "Adafactor", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"], _UNFUSED
)


def ours(name, parameters):
    import oarlock as ol

    return getattr(ol.optimizer, name)(1e-4, parameters=parameters)


def front(name, parameters):
    import oarlock.torch

    return getattr(oarlock.torch, name)(parameters, lr=1e-4)


def theirs(name, parameters, **options):
    import torch

    return getattr(torch.optim, UNFUSED.get(name, name))(parameters, lr=1e-4, **options)


def loop(make, name, width, depth, cycle=False):
    import torch

    torch.manual_seed(0)
    blocks = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(depth))
    optimizer, batch = make(name, blocks.parameters()), torch.randn(32, width)
    scheduler = cycle and torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-4, total_steps=10**6)

    def before():
        if scheduler and blocks[0].bias.grad is not None:
            scheduler.step()
        blocks.zero_grad()
        x = batch
        for block in blocks:
            x = x + 0.1 * block(x).tanh()
        x.square().mean().backward()

    step = partial(optimizer.step)
    step.before = before
    return step


def setups(make=ours, deepspeed=False, **peers):
    found = {f"torch {label}": partial(theirs, **options) for label, options in peers.items()}
    if deepspeed:
        found["deepspeed"] = deepspeed_optimizer
    return {label: partial(loop, each) for label, each in {"oarlock": make, **found}.items()}


WORKLOADS = [
    *(
        Workload(
            f"AdamW in a torch loop, {model}",
            setups(deepspeed=True, **_FUSED),
            ("AdamW", *sizes),
            target=3 if model == "300 small tensors" else 1,
        )
        for model, sizes in MODELS.items()
    ),
    *(
        Workload(
            f"AdamW, in place of PyTorch's, {model}",
            setups(front, deepspeed=True, **_FUSED),
            ("AdamW", *sizes),
            target=5 if model == "300 small tensors" else 1,
        )
        for model, sizes in MODELS.items()
    ),
    *(
        Workload(
            f"{name}, in place of PyTorch's, {model}",
            setups(front, **peers),
            (name, *MODELS[model]),
        )
        for name, peers in FRONTS.items()
        for model in ("300 small tensors", "25M")
    ),
    Workload(
        "AdamW under torch's OneCycleLR, 300 small tensors",
        setups(front, deepspeed=True, **_FUSED),
        ("AdamW", *MODELS["300 small tensors"], True),
        target=3,
    ),
    *(
        Workload(
            f"{name} in a torch loop, {model}",
            setups(**_UNFUSED),
            (name, *MODELS[model]),
            target=2,
        )
        for name in UNFUSED
        for model in ("300 small tensors", "25M")
    ),
]
