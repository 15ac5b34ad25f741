"""The public ``step()`` of each element-wise optimizer. `_steps.MODELS` gives the shapes."""

from functools import partial

from benchmarks import Workload
from benchmarks.workloads import _steps
from benchmarks.workloads._steps import Step, torch_step

SLOTS = {
    "SGD": 0,
    "Momentum": 1,
    "Adagrad": 1,
    "RMSProp": 1,
    "Lion": 1,
    "Adam": 2,
    "Adamax": 2,
    "Adadelta": 2,
    "NAdam": 2,
    "RAdam": 2,
    "Rprop": 2,
    "ASGD": 0,
}
FUSED = {"torch fused": partial(torch_step, mode="fused")}
COMPILED = {"torch compile": partial(torch_step, mode="compile")}
DEEPSPEED = {"deepspeed": _steps.deepspeed_step}


def peers(optimizer, clip=""):
    found = {} if optimizer == "Lion" else {"paddle": _steps.paddle_step}
    if _steps.OPTAX.get(optimizer, True):
        found["optax"] = _steps.optax_step
    if optimizer in _steps.DEEPSPEED and not clip:  # its optimizers do not clip
        found |= DEEPSPEED
    if optimizer in _steps.TORCH_FUSES:
        found |= FUSED
    elif _steps.TORCH.get(optimizer, True):
        found |= {f"torch {mode}": partial(torch_step, mode=mode) for mode in ("single", "foreach")}
    return found


def limit(slots):
    return {"limit": partial(_steps.bare_loop, slots=slots)}


def adamw(model, target=None, note="", more=None, ours=_steps.ours, **options):
    setups = {"oarlock": ours, **peers("AdamW", options.get("clip")), **(more or {})}
    return Workload(f"AdamW, {model}{note}", setups, (Step("AdamW", model, **options),), target)


def narrow(note, setups, target, dtype="bfloat16", **options):
    step = Step("AdamW", "25M", dtype=dtype, **options)
    return Workload(
        f"AdamW, 25M, {dtype}, {note}",
        {"oarlock": _steps.ours, "optax": _steps.optax_step, **setups},
        (step,),
        target,
    )


def other(optimizer, model):
    setups, target = {"oarlock": _steps.ours, **peers(optimizer)}, {}
    if model == "25M":
        if optimizer not in _steps.TORCH_FUSES:
            target = {label: 2 for label in setups if label.startswith(("torch", "paddle"))}
        setups |= limit(SLOTS[optimizer]) | (COMPILED if "torch single" in setups else {})
        target["limit"] = 0.9
    return Workload(f"{optimizer}, {model}", setups, (Step(optimizer, model),), target)


def their_schedule_free(step, foreach):
    import schedulefree

    optimizer = _steps.torch_optimizer(step, schedulefree.AdamWScheduleFree, foreach=foreach)
    optimizer.train()
    return optimizer.step


def optax_schedule_free(step):
    import optax

    rule = optax.contrib.schedule_free_adamw(1e-3)
    return _steps.jitted_rule(rule, step.arrays(0), step.arrays(1))


def schedule_free(model):
    theirs = {
        "schedulefree single": partial(their_schedule_free, foreach=False),
        "schedulefree foreach": partial(their_schedule_free, foreach=True),
    }
    setups, target = {"oarlock": _steps.ours, "optax": optax_schedule_free, **theirs}, {}
    if model == "25M":
        setups |= limit(2)
        target = dict.fromkeys(theirs, 4) | {"limit": 0.9}
    step = Step("ScheduleFreeAdamW", model)
    return Workload(f"ScheduleFreeAdamW, {model}", setups, (step,), target)


def our_switch(step, front):
    """Put the averaged weights in the parameters, and take them out again."""
    import oarlock.torch

    optimizer = _steps.torch_optimizer(step, oarlock.torch.ScheduleFreeAdamW)
    optimizer.train()
    optimizer.step()

    def block():
        with optimizer.averaged():
            pass

    return (lambda: (optimizer.eval(), optimizer.train())) if front else block


def their_switch(step, front):
    import schedulefree

    optimizer = _steps.torch_optimizer(step, schedulefree.AdamWScheduleFree)
    optimizer.train()
    optimizer.step()
    return lambda: (optimizer.eval(), optimizer.train())


def switch(name, front):
    setups = {"oarlock": our_switch, "schedulefree": their_switch}
    return Workload(f"ScheduleFreeAdamW, 25M, {name}", setups, (Step("", "25M"), front))


MASTERS = {"torch fused": _steps.torch_with_masters}
LEAN = {"multi_precision": False, "use_lowprecision_moment": True}

WORKLOADS = [
    adamw("tiny", 5),
    adamw("tiny", 5, ", bare arrays", ours=_steps.ours_on_arrays),
    adamw("300 small tensors", 10),
    adamw("300 small tensors", 5, ", new gradients", fresh=True),
    adamw("300 small tensors", 5, ", bare arrays", ours=_steps.ours_on_arrays),
    adamw("300 small tensors", note=", global-norm clip", clip="GlobalNorm"),
    adamw("1M", {"torch fused": 1.5}, more=COMPILED | limit(2)),
    adamw("5M, ragged", more=limit(2)),
    adamw("25M", {"limit": 0.9}, more=COMPILED | limit(2)),
    Workload("AdamW, 250M", {"oarlock": _steps.ours, **FUSED}, (Step("AdamW", "250M"),)),
    Workload(
        "AdamW, 10,000 small tensors",
        {"oarlock": _steps.ours, **FUSED, **DEEPSPEED},
        (Step("AdamW", "10,000 small tensors"),),
    ),
    adamw("25M", 1.3, ", global-norm clip", clip="GlobalNorm"),
    adamw("5M, ragged", note=", ClipGradByNorm", clip="Norm"),
    adamw("5M, ragged", note=", ClipGradByValue", clip="Value"),
    narrow("master weights, global-norm clip", MASTERS, 2.2, clip="GlobalNorm"),
    narrow("master weights", MASTERS, None, "float16"),
    narrow("bfloat16 moments", {"torch fused float32": FUSED["torch fused"]}, 1.6, options=LEAN),
    *(other(optimizer, model) for optimizer in SLOTS for model in ("tiny", "25M")),
    *map(schedule_free, ("tiny", "25M")),
    switch("averaged()", front=False),
    switch("eval() and train()", front=True),
]
