"""One optimizer step in each library, on the same model."""

import importlib
from dataclasses import dataclass, field
from itertools import cycle

import ml_dtypes
import numpy as np

_BLOCK = [(512, 1536), (1536,), (512, 512), (512,), (512, 2048), (2048,), (2048, 512), (512,)]
MODELS = {
    "tiny": [(64, 32), (32,), (32, 10), (10,)],
    "300 small tensors": [(32, 32)] * 300,
    "1M": [(512, 512), (512,)] * 4,
    "25M": [(50000, 128), *(_BLOCK + [(512,)] * 4) * 6],
    "250M": [(4096, 4096)] * 15,
    "10,000 small tensors": [(32, 32)] * 10_000,
    "5M, ragged": [(37 * n + 1, 211 - 3 * n) for n in range(1, 48)] + [(n,) for n in range(1, 48)],
}
# The other libraries' names for an optimizer, where they have one.
TORCH = {"RMSProp": "RMSprop", "Momentum": "SGD", "ASGD": None, "Lion": None}
OPTAX = {"Momentum": "sgd", "ASGD": None}
DEEPSPEED = {
    "AdamW": ("adam", "DeepSpeedCPUAdam", {"weight_decay": 0.01}),
    "Adam": ("adam", "DeepSpeedCPUAdam", {"adamw_mode": False}),
    "Adagrad": ("adagrad", "DeepSpeedCPUAdagrad", {}),
    "Lion": ("lion", "DeepSpeedCPULion", {}),
}
TORCH_FUSES = {"Adam", "AdamW", "Adagrad", "Momentum", "SGD"}


@dataclass(frozen=True)
class Step:
    optimizer: str
    model: str
    #: "GlobalNorm", "Norm" or "Value", at a limit of 1.
    clip: str = ""
    dtype: str = "float32"
    #: Whether each step has other gradient arrays than the last.
    fresh: bool = False
    #: These two are for Oarlock alone.
    rate: float = 1e-3
    options: dict = field(default_factory=dict)

    def arrays(self, seed, dtype=None):
        random, dtype = np.random.default_rng(seed), dtype or self.dtype
        kind = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
        return [random.standard_normal(s, np.float32).astype(kind) for s in MODELS[self.model]]

    def clipping(self, library):
        return getattr(library.nn, f"ClipGradBy{self.clip}")(1.0) if self.clip else None

    @property
    def momentum(self):
        return {"momentum": 0.9} if self.optimizer == "Momentum" else {}


def _stepping(step, parameters, make_gradients, call):
    """Return the timed call, which first hands out the next gradients if they are to change."""
    turns = cycle([make_gradients(seed) for seed in range(1, 2 + step.fresh)])

    def with_new_gradients():
        for parameter, gradient in zip(parameters, next(turns), strict=True):
            parameter.grad = gradient
        call()

    with_new_gradients()
    return with_new_gradients if step.fresh else call


def _our_optimizer(step, parameters):
    import oarlock as ol

    clip = step.clipping(ol)
    kind = getattr(ol.optimizer, step.optimizer)
    return kind(step.rate, parameters=parameters, grad_clip=clip, **step.options)


def ours(step):
    import oarlock as ol

    parameters = [ol.Parameter(array) for array in step.arrays(0)]
    return _stepping(step, parameters, step.arrays, _our_optimizer(step, parameters).step)


def ours_on_arrays(step):
    weights = step.arrays(0)
    optimizer = _our_optimizer(step, weights)
    pairs = list(zip(weights, step.arrays(1), strict=True))
    return lambda: optimizer.apply_gradients(pairs)


def _tensors(step, seed, dtype):
    import torch

    return [torch.from_numpy(a).to(getattr(torch, dtype)) for a in step.arrays(seed, "float32")]


def torch_step(step, mode, dtype="float32"):
    """``mode`` is fused, foreach, single or compile."""
    import torch

    parameters = [tensor.requires_grad_() for tensor in _tensors(step, 0, dtype)]
    options = {"fused": True} if mode == "fused" else {"foreach": mode != "single"}
    kind = getattr(torch.optim, TORCH.get(step.optimizer, step.optimizer))
    optimizer = kind(parameters, lr=1e-3, **step.momentum, **options)
    update = torch.compile(optimizer.step) if mode == "compile" else optimizer.step

    def clipped():
        clip = "clip_grad_value_" if step.clip == "Value" else "clip_grad_norm_"
        for together in parameters if step.clip == "Norm" else [parameters]:
            getattr(torch.nn.utils, clip)(together, 1.0, foreach=True)
        update()

    call = clipped if step.clip else update
    return _stepping(step, parameters, lambda seed: _tensors(step, seed, dtype), call)


def torch_optimizer(step, kind, **options):
    """Return an optimizer in torch's style, over float32 parameters that have gradients."""
    parameters = [tensor.requires_grad_() for tensor in _tensors(step, 0, "float32")]
    for parameter, gradient in zip(parameters, _tensors(step, 1, "float32"), strict=True):
        parameter.grad = gradient
    return kind(parameters, lr=1e-3, **options)


def torch_with_masters(step):
    """The usual recipe: widen the gradients, clip, step float32 copies and round them back."""
    import torch

    weights, gradients = _tensors(step, 0, step.dtype), _tensors(step, 1, step.dtype)
    masters = [weight.float().requires_grad_() for weight in weights]
    for master in masters:
        master.grad = torch.empty_like(master)
    optimizer, wide = torch.optim.AdamW(masters, fused=True), [master.grad for master in masters]

    @torch.no_grad()
    def call():
        torch._foreach_copy_(wide, gradients)
        if step.clip:
            torch.nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_copy_(weights, masters)

    return call


def deepspeed_optimizer(name, parameters):
    module, kind, options = DEEPSPEED[name]
    return getattr(importlib.import_module(f"deepspeed.ops.{module}"), kind)(parameters, **options)


def deepspeed_step(step):
    parameters = [tensor.requires_grad_() for tensor in _tensors(step, 0, "float32")]
    call = deepspeed_optimizer(step.optimizer, parameters).step
    return _stepping(step, parameters, lambda seed: _tensors(step, seed, "float32"), call)


def paddle_step(step):
    import paddle

    parameters = [
        paddle.create_parameter(
            a.shape, "float32", default_initializer=paddle.nn.initializer.Assign(a)
        )
        for a in step.arrays(0)
    ]
    clip = step.clipping(paddle)
    optimizer = getattr(paddle.optimizer, step.optimizer)(
        1e-3, parameters=parameters, grad_clip=clip
    )

    def gradients(seed):
        return [paddle.to_tensor(array) for array in step.arrays(seed)]

    return _stepping(step, parameters, gradients, optimizer.step)


def optax_step(step):
    import optax

    rule = getattr(optax, OPTAX.get(step.optimizer, step.optimizer.lower()))(1e-3, **step.momentum)
    if step.clip:
        # optax's clip for each tensor limits the root mean square, which costs the same.
        clips = {"GlobalNorm": "clip_by_global_norm", "Norm": "clip_by_block_rms", "Value": "clip"}
        rule = optax.chain(getattr(optax, clips[step.clip])(1.0), rule)
    keeps_masters = step.dtype != "float32" and step.options.get("multi_precision", True)
    return jitted_rule(rule, step.arrays(0), step.arrays(1), keeps_masters)


def jitted_rule(rule, weights, gradients, keeps_masters=False, repeats=1):
    """Return a step of an optax rule, which may update float32 copies of the weights."""
    import jax
    import optax

    weights, gradients = (list(map(jax.numpy.array, arrays)) for arrays in (weights, gradients))
    masters = [weight.astype("float32") for weight in weights] if keeps_masters else weights

    def update(carried, gradients):
        masters, state, rounded = carried
        gradients = [g.astype(master.dtype) for g, master in zip(gradients, masters, strict=True)]
        changes, state = rule.update(gradients, state, masters)
        masters = optax.apply_updates(masters, changes)
        return masters, state, [m.astype(w.dtype) for m, w in zip(masters, rounded, strict=False)]

    compiled = jax.jit(update, donate_argnums=0, keep_unused=True)
    # Some rules keep the weights in their state, and one buffer cannot be donated twice.
    state = jax.tree.map(jax.numpy.copy, rule.init(masters))
    box = [(masters, state, weights if keeps_masters else [])]

    def call():
        for _ in range(repeats):
            box[0] = compiled(box[0], gradients)
        box[0][0][-1].block_until_ready()

    return call


def bare_loop(step, slots):
    """Read a float32 gradient, and read and write a weight and ``slots`` more arrays."""
    import numba

    @numba.njit(parallel=True)
    def loop(grad, weight, first, second):
        for index in numba.prange(len(grad)):
            value = grad[index]
            weight[index] += value
            if slots > 0:
                first[index] += value
            if slots > 1:
                second[index] += value

    size = sum(map(np.prod, MODELS[step.model]))
    arrays = [np.random.default_rng(seed).random(size, np.float32) for seed in range(4)]
    return lambda: loop(*arrays)
