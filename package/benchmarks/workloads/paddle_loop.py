"""The step of oarlock.paddle beside Paddle's own, each after a forward and a backward pass.

Only the step is timed. Of Paddle's classes, only Adam and Momentum have a multi-tensor form.
"""

from functools import partial

from benchmarks import Workload
from benchmarks.workloads.torch_loop import MODELS

OTHERS = ["SGD", "Momentum", "Adam", "Adamax", "Adagrad", "Adadelta", "RMSProp", "ASGD", "Rprop"]
OTHERS += ["NAdam", "RAdam", "Lamb"]


def loop(module, name, width, depth, is_clipped=False, **options):
    import importlib

    import paddle

    paddle.seed(0)
    blocks = paddle.nn.LayerList(paddle.nn.Linear(width, width) for _ in range(depth))
    if is_clipped:
        decaying = {each.name for each in blocks.parameters() if each.ndim > 1}
        options["grad_clip"] = paddle.nn.ClipGradByGlobalNorm(1.0)
        options["apply_decay_param_fun"] = lambda name: name in decaying
    cls = getattr(importlib.import_module(module), name)
    optimizer = cls(1e-4, parameters=blocks.parameters(), **options)
    batch = paddle.randn([32, width])

    def before():
        optimizer.clear_grad()
        x = batch
        for block in blocks:
            x = x + 0.1 * block(x).tanh()
        x.square().mean().backward()

    step = partial(optimizer.step)
    step.before = before
    return step


def setups(name):
    theirs = partial(loop, "paddle.optimizer")
    found = {"oarlock": partial(loop, "oarlock.paddle"), "paddle": theirs}
    if name in ("Adam", "Momentum"):
        found["paddle multi-tensor"] = partial(theirs, use_multi_tensor=True)
    return found


WORKLOADS = [
    *(
        Workload(
            f"AdamW, in place of Paddle's, {model}",
            setups("AdamW"),
            ("AdamW", *MODELS[model]),
            target=target,
        )
        for model, target in {"300 small tensors": 5, "25M": 2}.items()
    ),
    *(
        Workload(
            f"AdamW, in place of Paddle's, with a clip and a decay filter, {model}",
            setups("AdamW"),
            ("AdamW", *MODELS[model], True),
        )
        for model in ("300 small tensors", "25M")
    ),
    *(
        Workload(
            f"{name}, in place of Paddle's, 300 small tensors",
            setups(name),
            (name, *MODELS["300 small tensors"]),
        )
        for name in OTHERS
    ),
]
