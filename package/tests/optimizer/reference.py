"""Every optimizer in plain float64 NumPy, and the cases on which to compare others with it.

Nothing here imports Oarlock. The rules follow their papers, with Paddle's conventions where the
two differ. To run a case on a library with Paddle's API::

    optimizer = getattr(library.optimizer, case.optimizer)(
        parameters=..., **arguments(case, scale, library)
    )

over ``initial_weights()``, named by their keys. Take one step for each item of
``gradients(scale)``, stepping the learning rate after it if it is a scheduler, and compare with
``trajectory(case, scale)`` through ``update_error``.

Options are plain JSON. ``{"L1Decay": [0.1]}`` stands for ``L1Decay(0.1)``, and likewise for clips
and schedulers; a clip's limits are in units of the gradient scale. A callback is the list of names
for which it is true, or a dict from names to its results.

Paddle 3.3.1's constructors, where ``lr`` stands for ``learning_rate=0.001``::

    Adam(lr, beta1=0.9, beta2=0.999, epsilon=1e-8, parameters=None, weight_decay=None,
        grad_clip=None, lazy_mode=False, multi_precision=False, use_multi_tensor=False,
        amsgrad=False, name=None)
    AdamW(lr, beta1=0.9, beta2=0.999, epsilon=1e-8, parameters=None, weight_decay=0.01,
        use_lowprecision_moment=False, lr_ratio=None, apply_decay_param_fun=None, grad_clip=None,
        lazy_mode=False, multi_precision=False, amsgrad=False, name=None)
    Adamax(lr, beta1=0.9, beta2=0.999, epsilon=1e-8, parameters=None, weight_decay=None,
        grad_clip=None, name=None)
    RMSProp(learning_rate, rho=0.95, epsilon=1e-6, momentum=0.0, centered=False, parameters=None,
        weight_decay=None, grad_clip=None, name=None)
    SGD(lr, parameters=None, weight_decay=None, grad_clip=None, multi_precision=False, name=None)
    Momentum(lr, momentum=0.9, parameters=None, use_nesterov=False, weight_decay=None,
        grad_clip=None, multi_precision=False, rescale_grad=1.0, use_multi_tensor=False, name=None)
    Adagrad(learning_rate, epsilon=1e-6, parameters=None, weight_decay=None, grad_clip=None,
        name=None, initial_accumulator_value=0.0)
    Adadelta(lr, epsilon=1e-6, rho=0.95, parameters=None, weight_decay=None, grad_clip=None,
        name=None)
    NAdam(learning_rate=0.002, beta1=0.9, beta2=0.999, epsilon=1e-8, momentum_decay=0.004,
        parameters=None, weight_decay=None, grad_clip=None, name=None)
    RAdam(lr, beta1=0.9, beta2=0.999, epsilon=1e-8, parameters=None, weight_decay=None,
        grad_clip=None, name=None)
    Rprop(lr, learning_rate_range=(1e-5, 50), parameters=None, etas=(0.5, 1.2), grad_clip=None,
        multi_precision=False, name=None)
    ASGD(lr, batch_num=1, parameters=None, weight_decay=None, grad_clip=None,
        multi_precision=False, name=None)
    Lamb(lr, lamb_weight_decay=0.01, beta1=0.9, beta2=0.999, epsilon=1e-6, parameters=None,
        grad_clip=None, exclude_from_weight_decay_fn=None, multi_precision=False,
        always_adapt=False, name=None)
    LBFGS(learning_rate=1.0, max_iter=20, max_eval=None, tolerance_grad=1e-7,
        tolerance_change=1e-9, history_size=100, line_search_fn=None, parameters=None,
        weight_decay=None, grad_clip=None, name=None)

Paddle has neither Lion nor Muon. Their options are those of ``lion`` and ``muon`` below; Muon's
``beta1``, ``beta2`` and ``epsilon`` are for the AdamW that updates whatever is not a matrix.
Adafactor, ScheduleFreeAdamW and Prodigy have the conventions of PyTorch, ``schedulefree`` and
``prodigyopt``.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

STEPS = 8
SCALES = (1.0, 1e-7)  # the second is near epsilon, where a misplaced epsilon shows
SHAPES = {"tall": (3, 2), "bias": (3,), "wide": (2, 4)}


def initial_weights():
    """Return new arrays by name. The bias is zero, where signs and norms have a special case."""
    random = np.random.RandomState(0)  # its stream is frozen, as the recordings need
    weights = {name: random.standard_normal(shape) for name, shape in SHAPES.items()}
    weights["bias"][:] = 0
    return weights


def gradients(scale):
    """Return each step's gradients by name. They swell and shrink, and one element stays zero."""
    random = np.random.RandomState(1)
    steps = [
        {name: scale * size * random.standard_normal(shape) for name, shape in SHAPES.items()}
        for size in (1.0, 2.0, 0.1, 0.05, 1.0, 0.3, 1.5, 0.1)
    ]
    for step in steps:
        step["wide"][0, 0] = 0
    return steps


# Each rule returns the new weight, given the weight p, the gradient g, the state s (whose entries
# start at zero), the step t (from 1) and the rate. Keyword defaults are the optimizer's.


def sgd(p, g, s, t, rate):
    return p - rate * g


def momentum(p, g, s, t, rate, momentum=0.9, use_nesterov=False):
    s["v"] = momentum * s["v"] + g
    return p - rate * (g + momentum * s["v"] if use_nesterov else s["v"])


def _moments(g, s, t, beta1, beta2):
    """Advance Adam's two averages and return them without their bias."""
    s["m"] = beta1 * s["m"] + (1 - beta1) * g
    s["v"] = beta2 * s["v"] + (1 - beta2) * g**2
    return s["m"] / (1 - beta1**t), s["v"] / (1 - beta2**t)


def adam(p, g, s, t, rate, beta1=0.9, beta2=0.999, epsilon=1e-8, amsgrad=False):
    m, v = _moments(g, s, t, beta1, beta2)
    if amsgrad:
        s["max"] = np.maximum(s["max"], s["v"])
        v = s["max"] / (1 - beta2**t)
    return p - rate * m / (np.sqrt(v) + epsilon)


def adamw(p, g, s, t, rate, weight_decay=0.01, apply_decay_param_fun=True, lr_ratio=1.0, **rest):
    rate *= lr_ratio
    if apply_decay_param_fun:
        p = p * (1 - rate * weight_decay)
    return adam(p, g, s, t, rate, **rest)


def adamax(p, g, s, t, rate, beta1=0.9, beta2=0.999, epsilon=1e-8):
    s["m"] = beta1 * s["m"] + (1 - beta1) * g
    s["u"] = np.maximum(beta2 * s["u"] + epsilon, np.abs(g))
    return p - rate / (1 - beta1**t) * s["m"] / s["u"]


def rmsprop(p, g, s, t, rate, rho=0.95, epsilon=1e-6, momentum=0.0, centered=False):
    s["square"] = rho * s["square"] + (1 - rho) * g**2
    s["mean"] = rho * s["mean"] + (1 - rho) * g
    variance = s["square"] - s["mean"] ** 2 if centered else s["square"]
    s["v"] = momentum * s["v"] + rate * g / np.sqrt(variance + epsilon)
    return p - s["v"]


def adagrad(p, g, s, t, rate, epsilon=1e-6, initial_accumulator_value=0.0):
    s["sum"] = s["sum"] + g**2
    return p - rate * g / (np.sqrt(initial_accumulator_value + s["sum"]) + epsilon)


def adadelta(p, g, s, t, rate, epsilon=1e-6, rho=0.95):
    s["square"] = rho * s["square"] + (1 - rho) * g**2
    delta = np.sqrt(s["delta"] + epsilon) / np.sqrt(s["square"] + epsilon) * g
    s["delta"] = rho * s["delta"] + (1 - rho) * delta**2
    return p - rate * delta


def nadam(p, g, s, t, rate, beta1=0.9, beta2=0.999, epsilon=1e-8, momentum_decay=0.004):
    _, v = _moments(g, s, t, beta1, beta2)
    mu = [beta1 * (1 - 0.5 * 0.96 ** (i * momentum_decay)) for i in range(1, t + 2)]
    m = mu[-1] * s["m"] / (1 - math.prod(mu)) + (1 - mu[-2]) * g / (1 - math.prod(mu[:-1]))
    return p - rate * m / (np.sqrt(v) + epsilon)


def radam(p, g, s, t, rate, beta1=0.9, beta2=0.999, epsilon=1e-8):
    m, _ = _moments(g, s, t, beta1, beta2)
    limit = 2 / (1 - beta2) - 1
    length = limit - 2 * t * beta2**t / (1 - beta2**t)
    if length <= 5:
        return p - rate * m
    rectifier = math.sqrt(
        (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
    )
    # Unlike Adam's, this epsilon is added to the root before its bias is removed.
    return p - rate * m * rectifier * math.sqrt(1 - beta2**t) / (np.sqrt(s["v"]) + epsilon)


def rprop(p, g, s, t, rate, learning_rate_range=(1e-5, 50), etas=(0.5, 1.2)):
    agreement = np.sign(g) * np.sign(s["previous"])
    factor = np.select([agreement < 0, agreement > 0], etas, 1.0)
    s["size"] = np.clip((rate if t == 1 else s["size"]) * factor, *learning_rate_range)
    s["previous"] = np.where(agreement < 0, 0.0, g)
    return p - s["size"] * np.sign(s["previous"])


def asgd(p, g, s, t, rate, batch_num=1):
    """Stochastic average gradient: descend along the mean of the latest gradients."""
    s[t] = g
    return p - rate * np.mean([s[i] for i in range(max(1, t - batch_num + 1), t + 1)], axis=0)


def lamb(
    p,
    g,
    s,
    t,
    rate,
    lamb_weight_decay=0.01,
    beta1=0.9,
    beta2=0.999,
    epsilon=1e-6,
    exclude_from_weight_decay_fn=False,
    always_adapt=False,
):
    decay = 0.0 if exclude_from_weight_decay_fn else lamb_weight_decay
    m, v = _moments(g, s, t, beta1, beta2)
    direction = m / (np.sqrt(v) + epsilon) + decay * p
    if (decay > 0 or always_adapt) and p.any() and direction.any():
        rate *= np.linalg.norm(p) / np.linalg.norm(direction)
    return p - rate * direction


def lion(p, g, s, t, rate, beta1=0.9, beta2=0.99, weight_decay=0.0):
    direction = np.sign(beta1 * s["m"] + (1 - beta1) * g)
    s["m"] = beta2 * s["m"] + (1 - beta2) * g
    return p - rate * (direction + weight_decay * p)


def muon(
    p,
    g,
    s,
    t,
    rate,
    weight_decay=0.1,
    momentum=0.95,
    nesterov=True,
    ns_coefficients=(3.4445, -4.775, 2.0315),
    ns_steps=5,
    ns_epsilon=1e-7,
    adjust_lr_fn="original",
    **adam_options,
):
    if p.ndim != 2:
        return adamw(p, g, s, t, rate, weight_decay, **adam_options)
    s["m"] = momentum * s["m"] + (1 - momentum) * g
    direction = momentum * s["m"] + (1 - momentum) * g if nesterov else s["m"]
    # A Newton-Schulz iteration is an odd polynomial of the singular values.
    left, singular, right = np.linalg.svd(direction, full_matrices=False)
    singular = singular / max(np.linalg.norm(direction), ns_epsilon)
    a, b, c = ns_coefficients
    for _ in range(ns_steps):
        singular = a * singular + b * singular**3 + c * singular**5
    rows, columns = p.shape
    gain = {
        "original": math.sqrt(max(1, rows / columns)),
        "match_rms_adamw": 0.2 * math.sqrt(max(rows, columns)),
    }[adjust_lr_fn]
    return p * (1 - rate * weight_decay) - rate * gain * (left * singular) @ right


def adafactor(
    p,
    g,
    s,
    t,
    rate,
    beta2_decay=-0.8,
    epsilon1=2.0**-52,
    epsilon2=1e-3,
    clip_threshold=1.0,
    weight_decay=0.0,
):
    def rms(x):
        return np.linalg.norm(x) / math.sqrt(x.size)

    new = t**beta2_decay
    if p.ndim < 2:
        v = s["v"] = (1 - new) * s["v"] + new * g**2
    else:
        s["rows"] = (1 - new) * s["rows"] + new * np.mean(g**2, axis=-1, keepdims=True)
        s["columns"] = (1 - new) * s["columns"] + new * np.mean(g**2, axis=-2, keepdims=True)
        v = s["rows"] @ s["columns"] / np.maximum(s["rows"].mean(-2, keepdims=True), epsilon1)
    u = g / np.sqrt(np.maximum(v, epsilon1**2))
    size = max(epsilon2, rms(p)) * min(rate, t**-0.5)
    return p * (1 - rate * weight_decay) - size * u / max(1, rms(u) / clip_threshold)


def schedule_free_adamw(
    p,
    g,
    s,
    t,
    rate,
    beta1=0.9,
    beta2=0.999,
    epsilon=1e-8,
    weight_decay=0.0,
    warmup_steps=0,
    r=0.0,
    weight_lr_power=2.0,
):
    """Keep every z, of which x is a weighted mean. Both are measured from the first weights."""
    if t == 1:
        s.update(start=p, zs=[], weights=[], rates=[])
    s["rates"].append(rate * min(1, t / warmup_steps) if warmup_steps else rate)
    s["weights"].append(t**r * max(s["rates"]) ** weight_lr_power)
    _, v = _moments(g, s, t, 0.0, beta2)
    s["z"] = s["z"] - s["rates"][-1] * (g / (np.sqrt(v) + epsilon) + weight_decay * p)
    s["zs"].append(s["z"])
    x = np.average(s["zs"], axis=0, weights=s["weights"])
    s["x"] = s["start"] + x
    return s["start"] + (beta1 * x + (1 - beta1) * s["z"])


def prodigy(
    p,
    g,
    s,
    t,
    rate,
    beta1=0.9,
    beta2=0.999,
    beta3=None,
    epsilon=1e-8,
    weight_decay=0.0,
    decouple=True,
    use_bias_correction=False,
    safeguard_warmup=False,
    d0=1e-6,
    d_coef=1.0,
    growth_rate=math.inf,
):
    """It is given all the parameters as one vector."""
    if t == 1:
        s.update(start=p, d=d0, d_max=d0)
    beta3 = math.sqrt(beta2) if beta3 is None else beta3
    if not decouple:
        g, weight_decay = g + weight_decay * p, 0.0
    if use_bias_correction:
        rate *= math.sqrt(1 - beta2**t) / (1 - beta1**t)
    d = s["d"]
    s["r"] = beta3 * s["r"] + rate * d**2 * (g @ (s["start"] - p))
    s["s"] = beta3 * s["s"] + (1 if safeguard_warmup else rate) * d**2 * g
    s["d_max"] = max(s["d_max"], d_coef * s["r"] / np.linalg.norm(s["s"], 1))
    s["d"] = s["d_max"] if d == d0 else min(s["d_max"], growth_rate * d)
    _moments(d * g, s, t, beta1, beta2)
    m = s["m"] if beta1 else s["d"] * g
    return p - rate * d * (m / (np.sqrt(s["v"]) + s["d"] * epsilon) + weight_decay * p)


RULES = {
    "SGD": sgd,
    "Momentum": momentum,
    "Adam": adam,
    "AdamW": adamw,
    "Adamax": adamax,
    "RMSProp": rmsprop,
    "Adagrad": adagrad,
    "Adadelta": adadelta,
    "NAdam": nadam,
    "RAdam": radam,
    "Rprop": rprop,
    "ASGD": asgd,
    "Lamb": lamb,
    "Lion": lion,
    "Muon": muon,
    "Adafactor": adafactor,
    "ScheduleFreeAdamW": schedule_free_adamw,
    "Prodigy": prodigy,
}
DECOUPLED = ("AdamW", "Lion", "Muon", "Adafactor", "ScheduleFreeAdamW", "Prodigy")
_CALLBACKS = ("apply_decay_param_fun", "exclude_from_weight_decay_fn", "lr_ratio")


def _call(option):
    """Split ``{"Name": [arguments]}`` into the name and the arguments."""
    ((name, values),) = option.items()
    return name, values


def _answer(callback, name):
    return callback[name] if isinstance(callback, dict) else name in callback


def rate_at(option, t):
    """Return the rate of step ``t``, from 1."""
    if not isinstance(option, dict):
        return option
    rate, step_size, gamma = option["StepDecay"]
    return rate * gamma ** ((t - 1) // step_size)


def clipped(grads, option, scale=1.0):
    """Return the gradients, by name, after the clip that ``option`` describes."""
    if option is None:
        return grads
    kind, limits = _call(option)
    limit = limits[0] * scale
    if kind == "ClipGradByValue":
        lowest = limits[1] * scale if len(limits) > 1 else -limit
        return {name: np.clip(g, lowest, limit) for name, g in grads.items()}
    norms = {name: np.linalg.norm(g) for name, g in grads.items()}
    if kind == "ClipGradByGlobalNorm":
        norms = dict.fromkeys(norms, math.hypot(*norms.values()))
    return {name: g * limit / max(norms[name], limit) for name, g in grads.items()}


def penalty(p, option):
    """Return what the regularizer that ``option`` describes adds to the gradient."""
    kind, (coeff,) = _call(option) if isinstance(option, dict) else ("L2Decay", [option])
    return coeff * {"L1Decay": np.sign(p), "L2Decay": p}[kind]


def _descend_together(options, weights, steps, rate):
    def joined(arrays):
        return np.concatenate([arrays[name].ravel() for name in weights])

    ends = np.cumsum([weight.size for weight in weights.values()])
    p, state, history = joined(weights), defaultdict(float), []
    for t, grads in enumerate(steps, 1):
        p = prodigy(p, joined(grads), state, t, rate_at(rate, t), **options)
        parts = zip(weights.items(), np.split(p, ends[:-1]), strict=True)
        history.append({name: part.reshape(weight.shape) for (name, weight), part in parts})
    return history


def descend(optimizer, options, weights, steps, scale=1.0):
    """Return the weights, by name, after each of ``steps``, which are gradients by name."""
    options = dict(options)
    rate, clip = options.pop("learning_rate"), options.pop("grad_clip", None)
    decay = 0.0 if optimizer in DECOUPLED else options.pop("weight_decay", 0.0)
    rescale = options.pop("rescale_grad", 1.0)
    if optimizer == "Prodigy":
        return _descend_together(options, weights, [clipped(g, clip, scale) for g in steps], rate)
    states = {name: defaultdict(float) for name in weights}
    weights, history = dict(weights), []
    for t, grads in enumerate(steps, 1):
        for name, g in clipped(grads, clip, scale).items():
            own = {k: _answer(v, name) if k in _CALLBACKS else v for k, v in options.items()}
            g = rescale * g + penalty(weights[name], decay)
            weights[name] = RULES[optimizer](
                weights[name], g, states[name], t, rate_at(rate, t), **own
            )
        history.append(dict(weights))
    return history


def trajectory(case, scale):
    """Return the weights, by name, after each step of ``case``."""
    return descend(case.optimizer, case.options, initial_weights(), gradients(scale), scale)


def arguments(case, scale, library):
    """Return the case's options as keyword arguments for ``library``, Oarlock or Paddle."""

    def build(key, option):
        if key in _CALLBACKS:  # some receive the parameter, and some its name
            return lambda parameter: _answer(option, getattr(parameter, "name", parameter))
        if not isinstance(option, dict):
            return tuple(option) if isinstance(option, list) else option
        name, values = _call(option)
        if key == "grad_clip":
            return getattr(library.nn, name)(*(limit * scale for limit in values))
        module = library.regularizer if key == "weight_decay" else library.optimizer.lr
        return getattr(module, name)(*values)

    return {key: build(key, option) for key, option in case.options.items()}


def flatten(history):
    """Return a trajectory as an array with one row per step."""
    return np.array([np.concatenate([np.ravel(step[name]) for name in SHAPES]) for step in history])


def update_error(actual, expected):
    """Return the worst error in any step's update, relative to that step's largest update.

    Both are flattened trajectories. Comparing weights would hide a wrong update that is small
    beside them. Only the rounding of the weights themselves is forgiven.
    """
    start = flatten([initial_weights()])
    got, wanted = (np.diff(path, axis=0, prepend=start) for path in (actual, expected))
    rounding = 2 * np.spacing(np.abs(expected) + np.abs(wanted))
    excess = np.maximum(np.abs(got - wanted) - rounding, 0)
    return np.max(excess / np.abs(wanted).max(axis=1, keepdims=True))


class Case(NamedTuple):
    id: str
    optimizer: str
    options: dict


_CLIPS = {
    "clip_value": {"grad_clip": {"ClipGradByValue": [0.5, -0.25]}},
    "clip_norm": {"grad_clip": {"ClipGradByNorm": [1.0]}},
    "clip_global_norm": {"grad_clip": {"ClipGradByGlobalNorm": [2.0]}},
}
_DROP = {"learning_rate": {"StepDecay": [0.1, 3, 0.25]}}
_SHARED = {**_CLIPS, "rate_drop": _DROP}
_DECAY = {
    "decay": {"weight_decay": 0.25},
    "clip_then_decay": {"weight_decay": 0.25, **_CLIPS["clip_global_norm"]},
}
_PENALTIES = {
    **_DECAY,
    "l1": {"weight_decay": {"L1Decay": [0.125]}},
    "l2": {"weight_decay": {"L2Decay": [0.125]}},
}
_BETAS = {"betas": {"beta1": 0.7, "beta2": 0.8}, "epsilon": {"epsilon": 1e-3}}
_AMSGRAD = {"amsgrad": {"amsgrad": True, "beta2": 0.6}}
#: With these Prodigy's estimate rises in several steps, though the gradients are random.
_RISING = {"d0": 0.01, "d_coef": 200.0}
_VARIANTS = {
    "Adam": {
        **_SHARED,
        **_PENALTIES,
        **_BETAS,
        **_AMSGRAD,
        "clip_symmetric": {"grad_clip": {"ClipGradByValue": [0.5]}},
    },
    "AdamW": {
        **_SHARED,
        **_DECAY,
        **_BETAS,
        **_AMSGRAD,
        "no_decay": {"weight_decay": 0.0},
        "chosen_decay": {"apply_decay_param_fun": ["tall"], "weight_decay": 0.25},
        "lr_ratio": {"lr_ratio": {"tall": 0.5, "bias": 1.0, "wide": 2.0}},
    },
    "Adamax": {**_SHARED, **_PENALTIES, **_BETAS},
    "RMSProp": {
        **_SHARED,
        **_PENALTIES,
        "rho": {"rho": 0.7},
        "epsilon": {"epsilon": 1e-14},
        "momentum": {"momentum": 0.9},
        "centered": {"centered": True},
        "all": {"centered": True, "momentum": 0.9, "epsilon": 1e-14, **_DROP},
    },
    "SGD": {**_SHARED, **_PENALTIES},
    "Momentum": {
        **_SHARED,
        **_PENALTIES,
        "momentum": {"momentum": 0.6},
        "nesterov": {"use_nesterov": True, "weight_decay": 0.25},
        "rescale": {"rescale_grad": 0.25, "weight_decay": 0.25},
    },
    "Adagrad": {
        **_SHARED,
        **_PENALTIES,
        "epsilon": {"epsilon": 1e-3},
        "accumulator": {"initial_accumulator_value": 0.5},
    },
    "Adadelta": {**_SHARED, **_PENALTIES, "rho": {"rho": 0.7}, "epsilon": {"epsilon": 1e-14}},
    "NAdam": {**_SHARED, **_PENALTIES, **_BETAS, "momentum_decay": {"momentum_decay": 0.5}},
    "RAdam": {**_SHARED, **_PENALTIES, **_BETAS, "betas": {"beta1": 0.7, "beta2": 0.9}},
    "Rprop": {
        # It sees only signs, so only a clip that can zero a gradient shows.
        "clip_value": {"grad_clip": {"ClipGradByValue": [0.5, 0.0]}},
        "etas": {"etas": [0.25, 1.5]},
        "range": {"learning_rate_range": [0.04, 0.125]},
    },
    "ASGD": {
        **_SHARED,
        **_PENALTIES,
        "batches": {"batch_num": 3},
        "batches_decay": {"batch_num": 3, "weight_decay": 0.25},
    },
    "Lamb": {
        **_SHARED,
        **_BETAS,
        "decay": {"lamb_weight_decay": 0.25},
        "no_decay": {"lamb_weight_decay": 0.0},
        "always_adapt": {"lamb_weight_decay": 0.0, "always_adapt": True},
        "excluded": {"exclude_from_weight_decay_fn": ["bias", "wide"]},
    },
    "Lion": {**_SHARED, **_DECAY, "betas": _BETAS["betas"]},
    "Muon": {
        **_SHARED,
        **_DECAY,
        **_BETAS,
        "momentum": {"momentum": 0.6},
        "no_nesterov": {"nesterov": False},
        "iteration": {"ns_coefficients": [1.875, -1.25, 0.375], "ns_steps": 3},
        "ns_epsilon": {"ns_epsilon": 0.5},
        "match_adamw": {"adjust_lr_fn": "match_rms_adamw"},
    },
    "Adafactor": {
        **_SHARED,
        **_DECAY,
        "beta2_decay": {"beta2_decay": -0.4},
        "epsilons": {"epsilon1": 1e-2, "epsilon2": 2.0},
        "clip_threshold": {"clip_threshold": 1.25},
        "large_rate": {"learning_rate": 0.5},
    },
    "ScheduleFreeAdamW": {
        **_SHARED,
        **_DECAY,
        **_BETAS,
        "warmup": {"warmup_steps": 3},
        "weighting": {"warmup_steps": 5, "r": 0.5, "weight_lr_power": 1.0},
    },
    "Prodigy": {
        name: _RISING | options
        for name, options in {
            **_SHARED,
            **_DECAY,
            **_BETAS,
            "rising": {},
            "beta3": {"beta3": 0.5},
            "no_momentum": {"beta1": 0.0, "d_coef": 20.0},
            "coupled": {"weight_decay": 0.25, "decouple": False},
            "bias_correction": {"use_bias_correction": True},
            "safeguard": {"safeguard_warmup": True, "d_coef": 3000.0},
            "growth_rate": {"growth_rate": 1.125},
        }.items()
    },
}

CASES = [
    Case(f"{optimizer}-{variant}", optimizer, {"learning_rate": 0.1, **options})
    for optimizer, variants in _VARIANTS.items()
    for variant, options in {"default": {}, **variants}.items()
]
