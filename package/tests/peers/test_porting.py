"""Every row of the porting guide's tables, run against the real libraries."""

import ast
import inspect
import math
import re
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch

import oarlock as ol

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:paddle")

GUIDE = (Path(__file__).parents[3] / "docs/guides/porting.md").read_text("utf-8")
# Paddle's float64 kernels hold their options in float32, and its RAdam is the least exact.
SAME, DIFFERS = 1e-4, 1e-3
START = np.array([1.0, -2.0, 0.5, 3.0, 1.0])
CURVATURE = np.array([1.0, 3.0, 30.0, 0.1, 1e-6])  # the last gives gradients near epsilon
METRICS = [5, 4, 4, 4, 1, 2, 2, 2, 1.5, 1.5, 1.2, 1.2, 1.1, 1.1, 1.1, 1.1, 1.1, 1.1, 1.1, 1.1]


def rows(heading):
    section = GUIDE.split(f"## {heading}\n")[1].split("\n## ")[0]
    lines = re.findall(r"^\| (.*) \|$", section, re.MULTILINE)[1:]
    return [[cell.strip("`") for cell in line.split(" | ")] for line in lines]


def name_of(call):
    return call.partition("(")[0]


def verdict(one, other):
    one, other = np.array(one), np.array(other)
    gap = (abs(one - other).max(axis=0) / abs(other).max(axis=0)).max()
    return "same" if gap < SAME else "differs" if gap > DIFFERS else f"unclear: {gap}"


def parameter(library, values, dtype="float64"):
    if library is torch:
        return torch.tensor(values, requires_grad=True)
    tensor = library.to_tensor(np.array(values, "d")).astype(dtype)
    kind = ol.Parameter if library is ol else paddle.base.framework.EagerParamBase.from_tensor
    return kind(tensor)


def moves(library, call):
    """Return how far an optimizer has moved after each step down a quadratic."""
    p, name = parameter(library, START), name_of(call)
    if library is torch:
        build, curvature = partial(getattr(torch.optim, name), [p]), torch.tensor(CURVATURE)
    else:
        build = partial(getattr(library.optimizer, name), parameters=[p])
        curvature = library.to_tensor(CURVATURE)
    optimizer, path = eval(call, {name: build}), []

    def closure():
        optimizer.zero_grad() if library is torch else optimizer.clear_grad()
        loss = (curvature * p * p).sum()
        loss.backward()
        return loss

    for _ in range(1 if call == "LBFGS()" else 12):
        if name == "LBFGS":
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
        path.append(np.array(p.tolist()) - START)
    return path


@pytest.mark.parametrize(("ours", "theirs", "result", "defaults"), rows("Optimizers"))
def test_optimizer(ours, theirs, result, defaults):
    path = moves(ol, ours)
    assert verdict(path, moves(paddle, ours)) == "same"
    assert verdict(path, moves(torch, theirs)) == result
    rate = inspect.signature(getattr(ol.optimizer, name_of(ours))).parameters["learning_rate"]
    bare = f"{name_of(ours)}({0.01 if rate.default is rate.empty else ''})"
    path = moves(ol, bare)
    assert verdict(path, moves(paddle, bare)) == "same"
    assert verdict(path, moves(torch, f"{name_of(theirs)}()")) == defaults


def rates(library, call):
    """Return the rate and the momentum at each epoch."""
    if library is torch:
        opt = torch.optim.SGD([parameter(torch, [0.0])], 0.1, momentum=0.9)
        scheduler = eval(call, {**vars(torch.optim.lr_scheduler), "opt": opt, "math": math})
        opt.step()
        group = opt.param_groups[0]
    else:
        scheduler = eval(call, dict(vars(library.optimizer.lr)))
    found = []
    for metric in METRICS:
        found.append([group["lr"], group["momentum"]] if library is torch else [scheduler(), 0.9])
        scheduler.step(*[metric] * ("Plateau" in call))
    return np.reshape(found, (1, -1)) + 1e-12  # each epoch is judged on its own scale


@pytest.mark.parametrize(("ours", "theirs", "result"), rows("Schedulers"))
def test_scheduler(ours, theirs, result):
    assert verdict(rates(ol, ours), rates(paddle, ours)) == "same"
    assert verdict(rates(ol, ours), rates(torch, theirs)) == result


def test_every_class_that_torch_also_has_is_listed():
    listed = {name_of(row[0]) for row in rows("Optimizers") + rows("Schedulers")}
    others = {"LRScheduler", "Optimizer", "functional", "Lamb", "Lion", "Muon"}
    others |= {"Adafactor", "Prodigy", "ScheduleFreeAdamW"}  # which Paddle lacks
    others |= {"Slot", "Reduction", "Transform"}
    assert listed == {*ol.optimizer.__all__, *ol.optimizer.lr.__all__} - others
    assert not hasattr(torch.optim, "Lamb")
    assert not hasattr(torch.optim, "Lion")


#: PyTorch's name for an argument of ours, where it has none of the same name.
RENAMED = {
    "learning_rate": "lr",
    "base_learning_rate": "base_lr",
    "max_learning_rate": "max_lr",
    "learning_rate_range": "step_sizes",
    "epsilon": "eps",
    "ns_epsilon": "eps",
    "rho": "alpha",
    "use_nesterov": "nesterov",
    "decay_steps": "total_iters",
    "total_steps": "total_iters",
    "exp_gamma": "gamma",
    "divide_factor": "div_factor",
    "phase_pct": "pct_start",
}
REQUIRED = inspect.Parameter.empty
#: What None stands for, on either side.
NONE_MEANS = {"weight_decay": 0, "adjust_lr_fn": "original"}
COUNTERPARTS = {
    name_of(row[0]): name_of(row[1])
    for heading in ("Optimizers", "Schedulers", "Rules that differ")
    for row in rows(heading)
}


def defaults_of(library, name):
    optimizers = torch.optim if library is torch else library.optimizer
    schedulers = optimizers.lr_scheduler if library is torch else optimizers.lr
    cls = getattr(optimizers, name, None) or getattr(schedulers, name)
    found = {key: each.default for key, each in inspect.signature(cls).parameters.items()}
    found |= {key: value for key, value in NONE_MEANS.items() if found.get(key, REQUIRED) is None}
    return found | dict(zip(("beta1", "beta2"), found.get("betas", ()), strict=False))


def written(call):
    """Return the arguments of a call in the table of defaults, each with its value."""
    node = ast.parse(call, mode="eval").body
    required = [(each.id, REQUIRED) for each in node.args]
    return required + [(each.arg, ast.literal_eval(each.value)) for each in node.keywords]


@pytest.mark.parametrize(("name", "counterpart"), COUNTERPARTS.items())
def test_the_defaults_that_differ_are_all_given_with_their_values(name, counterpart):
    ours, theirs = defaults_of(ol, name), defaults_of(torch, counterpart)
    actual = []
    for key, value in ours.items():
        other = key if key in theirs else RENAMED.get(key)
        if other in theirs:
            other_value = theirs.pop(other)
            if value != other_value:
                actual.append(((key, value), (other, other_value)))
    listed = [
        pair
        for left, right in rows("Defaults that differ")
        if (name_of(left), name_of(right)) == (name, counterpart)
        for pair in zip(written(left), written(right), strict=True)
    ]
    assert listed == actual
    for (key, value), _ in listed:
        assert defaults_of(paddle, name)[key] == value


def test_whatever_is_marked_as_differing_is_explained():
    defaults = {name_of(row[0]) for row in rows("Defaults that differ")}
    rules = {row[0] for row in rows("Rules that differ")}
    assert defaults <= COUNTERPARTS.keys()
    for call, _, result, *_ in rows("Optimizers") + rows("Schedulers"):
        assert result == "same" or name_of(call) in rules
    for call, _, _, verdict_on_defaults in rows("Optimizers"):
        assert (name_of(call) in defaults) == (verdict_on_defaults == "differs")


@pytest.mark.parametrize("shape", [(3,), (4, 3, 2, 2)])
def test_muon_takes_shapes_that_torch_refuses(shape):
    with pytest.raises(ValueError, match="2D"):
        torch.optim.Muon([torch.ones(shape, requires_grad=True)])
    weight = np.zeros(shape, np.float32)
    ol.optimizer.Muon(parameters=[weight]).apply_gradients([(weight, np.ones(shape, np.float32))])
    assert (weight < 0).all()


@pytest.mark.parametrize(
    ("library", "call", "last"),
    [
        (ol, "PolynomialDecay(0.1, 10)", 1e-4),
        (torch, "PolynomialLR(opt, 10)", 0),
        (ol, "OneCycleLR(0.1, 20)", 1e-4),
        (torch, "OneCycleLR(opt, 0.1, 20)", 0.1 / 25 / 10000),
    ],
)
def test_where_a_schedule_ends_by_default(library, call, last):
    assert rates(library, call)[0, -2] == pytest.approx(last, abs=1e-11)


def test_only_torch_cycles_the_momentum():
    cycled = rates(torch, "CyclicLR(opt, 0.01, 0.1, 4)")
    assert verdict(rates(ol, "CyclicLR(0.01, 0.1, 4)"), cycled) == "differs"


def stepped(optimizer, *pairs):
    """Step with a gradient for each parameter, and return their values."""
    for p, gradient in pairs:
        (p.astype("float64") * gradient).sum().backward()
    optimizer.step()
    optimizer.clear_grad()
    return [round(p.astype("float64").item(), 4) for p, _ in pairs]


def positional(library, p):
    return stepped(library.optimizer.SGD(0.1, [p], None, None), (p, 1))


def drift(library, p):
    optimizer = library.optimizer.Momentum(0.1, 0.5, [p])
    stepped(optimizer, (p, 1))
    optimizer.step()
    return round(p.item(), 4)


def minimize(library, p):
    library.optimizer.SGD(0.1, [p]).minimize(p.sum())
    return round(p.item(), 4)


def twice(library, p):
    return stepped(library.optimizer.SGD(0.1, [p, p]), (p, 1))


def unknown_key(library, p):
    return stepped(library.optimizer.SGD(0.1, [{"params": [p], "lr": 0.5}]), (p, 1))


def halve_rate(library, p):
    if library is ol:
        p.learning_rate = 0.5
    else:
        p.optimize_attr["learning_rate"] = 0.5


def group_rate(library, p):
    halve_rate(library, p)
    return stepped(library.optimizer.SGD(0.1, [{"params": [p], "learning_rate": 2.0}]), (p, 1))


def plain_group(library, p):
    halve_rate(library, p)
    p.regularizer = library.regularizer.L2Decay(3.0)
    return stepped(library.optimizer.SGD(0.1, [{"params": [p]}]), (p, 1))


def group_without_decay(library, p):
    return stepped(library.optimizer.SGD(0.1, [{"params": [p], "weight_decay": None}], 1.0), (p, 1))


def adamw_regularizer(library, p):
    p.regularizer = library.regularizer.L2Decay(0.5)
    return stepped(library.optimizer.AdamW(0.1, parameters=[p], weight_decay=1.0), (p, 0))


def lamb_group_decay(library, p):
    groups = [{"params": [p], "weight_decay": 0.0}]
    return stepped(library.optimizer.Lamb(0.1, 0.5, parameters=groups), (p, 0))


def rprop_multiplier(library, p):
    halve_rate(library, p)
    return stepped(library.optimizer.Rprop(0.1, parameters=[p]), (p, 1))


def lr_ratio(library, p):
    optimizer = library.optimizer.AdamW(0.1, parameters=[p], weight_decay=0, lr_ratio=lambda _: 0.5)
    return stepped(optimizer, (p, 1))


def rescaled(library, p):
    return stepped(library.optimizer.Momentum(0.1, parameters=[p], rescale_grad=0.5), (p, 1))


def decay_callback(library, p):
    p.name, asked = "p", []
    options = {"apply_decay_param_fun": lambda name: not asked.append(name)}
    optimizer = library.optimizer.AdamW(parameters=[p], **options)
    for _ in range(3):
        stepped(optimizer, (p, 1))
    return len(asked)


def changed_clip(library, p):
    clip = library.nn.ClipGradByGlobalNorm(1.0)
    optimizer = library.optimizer.SGD(0.1, [p], grad_clip=clip)
    clip.clip_norm = 0.5
    return stepped(optimizer, (p, 2))


def low_precision_moment(library, _):
    p = parameter(library, [1.0], "float32")
    optimizer = library.optimizer.AdamW(parameters=[p], use_lowprecision_moment=True)
    stepped(optimizer, (p, 1))
    return "bfloat16" in str(optimizer.state_dict())


def lbfgs_minimum(library, parameters, **options):
    optimizer = library.optimizer.LBFGS(parameters=[{"params": [p]} for p in parameters], **options)

    def closure():
        optimizer.clear_grad()
        loss = sum(((p - 3) * (p - 3)).sum() for p in parameters)
        loss.backward()
        return loss

    optimizer.step(closure)
    return [round(p.item(), 4) for p in parameters]


def lbfgs_decay(library, p):
    return lbfgs_minimum(library, [p], weight_decay=1.0)


def lbfgs_groups(library, p):
    return lbfgs_minimum(library, [p, parameter(library, [1.0])])


def in_main_grad(library, _):
    p = parameter(paddle, [1.0])
    p.main_grad = paddle.ones([1], "float64")
    library.optimizer.Adam(0.1, parameters=[p]).step()
    return round(p.item(), 4)


def no_grad_set(library, p):
    q = parameter(library, [1.0])
    loss = (p + q).sum()
    loss.backward()
    library.optimizer.SGD(0.1, [p, q]).minimize(loss, no_grad_set=[p])
    return round(p.item(), 4)


def paddles_scheduler(library, p):
    return stepped(library.optimizer.SGD(paddle.optimizer.lr.StepDecay(0.1, 1), [p]), (p, 1))


def negative_rate(library, p):
    return stepped(library.optimizer.SGD(-0.1, [p]), (p, 1))


def small_updates(library, _):
    p = parameter(library, [1.0], "bfloat16")
    optimizer = library.optimizer.SGD(1e-3, [p])
    return [stepped(optimizer, (p, 1)) for _ in range(100)][-1]


def clipped_groups(library, p):
    q, clip = parameter(library, [1.0]), library.nn.ClipGradByGlobalNorm(1.0)
    optimizer = library.optimizer.SGD(1.0, [{"params": [p]}, {"params": [q]}], grad_clip=clip)
    return stepped(optimizer, (p, 3), (q, 4))


def nan_gradient(library, p):
    optimizer = library.optimizer.SGD(1.0, [p], grad_clip=library.nn.ClipGradByGlobalNorm(1.0))
    return str(stepped(optimizer, (p, math.nan)))


def unclipped_nan(library, p):
    return str(stepped(library.optimizer.SGD(1.0, [p]), (p, math.nan)))


def snapshot(library, p):
    optimizer = library.optimizer.Momentum(0.1, 0.5, [p])
    stepped(optimizer, (p, 1))
    state = optimizer.state_dict()
    before = str(state)
    stepped(optimizer, (p, 1))
    return str(state) == before


def same_keys(library, p):
    states = []
    for each in p, parameter(library, [1.0]):
        optimizer = library.optimizer.Momentum(0.1, 0.5, [each])
        stepped(optimizer, (each, 1))
        states.append(optimizer.state_dict())
    return str(states[0]) == str(states[1])


def saved_rate(library, p):
    first, second = (library.optimizer.SGD(0.1, [p]) for _ in range(2))
    first.set_lr(0.5)
    second.set_state_dict(first.state_dict())
    return second.get_lr()


def last_epoch(library, _):
    return math.isclose(library.optimizer.lr.CosineAnnealingDecay(0.1, 10, last_epoch=4)(), 0.05)


def plateau(library, _):
    scheduler = library.optimizer.lr.ReduceOnPlateau(1.0, patience=1)
    for _ in range(3):
        scheduler.step(-1.0)
    return scheduler()


def ignored_rows(library, _):
    scores, labels = library.zeros([2, 2]), library.to_tensor([1, -1])
    return round(library.nn.functional.cross_entropy(scores, labels, ignore_index=-1).item(), 3)


#: For each row, what to run, and what it gives in Paddle and in Oarlock.
DEPARTURES = {
    "Options after": (positional, [0.9], TypeError),
    "clear_grad": (drift, 0.85, 0.9),
    "minimize": (minimize, 1, 0.9),
    "A parameter listed twice": (twice, [0.8], [0.9]),
    "An unknown group key": (unknown_key, [0.9], ValueError),
    "A group's `learning_rate": (group_rate, [0.8], [0.9]),
    "A group that sets neither": (plain_group, [0.9], [0.8]),
    "weight_decay=None": (group_without_decay, [0.8], [0.9]),
    "A parameter's own regularizer": (adamw_regularizer, [0.8], [0.9]),
    "A group's `weight_decay": (lamb_group_decay, [0.9], [1.0]),
    "A rate multiplier": (rprop_multiplier, [0.9], [0.95]),
    "lr_ratio": (lr_ratio, NotImplementedError, [0.95]),
    "rescale_grad": (rescaled, [0.9], [0.95]),
    "The callback": (decay_callback, 3, 1),
    "A clip that is changed": (changed_clip, [0.95], [0.9]),
    "use_lowprecision_moment": (low_precision_moment, False, True),
    "weight_decay` in": (lbfgs_decay, [3.0], [2.0]),
    "Several groups": (lbfgs_groups, [1.0, 3.0], [3.0, 3.0]),
    "A gradient in `main_grad": (in_main_grad, 1.0, 0.9),
    "no_grad_set": (no_grad_set, 0.9, 1.0),
    "One of Paddle's schedulers": (paddles_scheduler, [0.9], TypeError),
    "A negative rate": (negative_rate, [1.1], ValueError),
    "Small bfloat16": (small_updates, [1], [0.8984]),
    "Global-norm clipping of groups": (clipped_groups, [0, 0], [0.4, 0.2]),
    "A NaN gradient under": (nan_gradient, "[nan]", "[1.0]"),
    "A NaN gradient with": (unclipped_nan, "[nan]", "[1.0]"),
    "state_dict": (snapshot, False, True),
    "Its keys": (same_keys, False, True),
    "A rate from": (saved_rate, 0.1, 0.5),
    "A scheduler built with": (last_epoch, False, True),
    "A plateau": (plateau, 1, 0.1),
    "Ignored rows": (ignored_rows, 0.347, 0.693),
}


@pytest.mark.filterwarnings("ignore:.* was not finite")
@pytest.mark.parametrize("case", [row[0] for row in rows("Where Oarlock departs from Paddle")])
def test_departure_from_paddle(case):
    ((run, *results),) = (found for start, found in DEPARTURES.items() if case.startswith(start))
    for library, expected in zip((paddle, ol), results, strict=True):
        if isinstance(expected, type):
            with pytest.raises(expected):
                run(library, parameter(library, [1.0]))
        else:
            assert run(library, parameter(library, [1.0])) == expected, library.__name__
