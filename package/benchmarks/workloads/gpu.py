"""Steps, products and permutations on a GPU. Each timed call queues ten, then waits for them."""

import functools
import itertools
import math
import os

import ml_dtypes
import numpy as np

from benchmarks import Workload
from benchmarks.workloads import _steps

REPEATS = 10
_BLOCK = [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768), *[(768,)] * 6]
LARGE = [(50257, 768), (1024, 768), *_BLOCK * 12, (768,), (768,)]
SMALL = [(32, 32)] * 500
RAGGED = [(97 + 13 * index, 1009 - 7 * index) for index in range(94)]
MATRICES = [shape for shape in _BLOCK * 12 if len(shape) == 2]


def _queued(call, wait):
    def repeated():
        for _ in range(REPEATS):
            call()
        wait()

    return repeated


def _on_our_stream(call):
    from oarlock._runtime import devices

    return _queued(call, lambda: devices.fence()())


def _on_torch_stream(call):
    import torch

    return _queued(call, torch.cuda.synchronize)


def _host_arrays(shapes, dtype):
    random, kind = np.random.default_rng(0), getattr(ml_dtypes, dtype, dtype)
    return [random.standard_normal(shape, np.float32).astype(kind) for shape in shapes]


def _our_tensors(shapes, dtype):
    import oarlock as ol

    return [ol.to_tensor(array, place="gpu") for array in _host_arrays(shapes, dtype)]


def _torch_tensors(shapes, dtype):
    import torch

    return [torch.randn(shape, device="cuda", dtype=getattr(torch, dtype)) for shape in shapes]


def our_step(shapes, dtype, clip, **options):
    import oarlock as ol

    tensors = _our_tensors(shapes * 2, dtype)
    parameters = [ol.Parameter(tensor) for tensor in tensors[: len(shapes)]]
    for parameter, gradient in zip(parameters, tensors[len(shapes) :], strict=True):
        parameter.grad = gradient
    clip = ol.nn.ClipGradByGlobalNorm(1.0) if clip else None
    optimizer = ol.optimizer.AdamW(parameters=parameters, grad_clip=clip, **options)
    return _on_our_stream(optimizer.step)


def our_offloaded_step(shapes, dtype, clip):
    return our_step(shapes, dtype, clip, offload=True)


def torch_step(shapes, dtype, clip, home="cuda"):
    """With 16-bit weights or another home, the usual recipe: step float32 copies and copy back."""
    import torch

    weights, gradients = _torch_tensors(shapes, dtype), _torch_tensors(shapes, dtype)
    copied = dtype != "float32" or home != "cuda"

    def copies(tensors):
        moved = [tensor.to(home, torch.float32) for tensor in tensors]
        return [tensor.pin_memory() for tensor in moved] if home == "cpu" else moved

    masters, wide = copies(weights), copies(gradients)
    for master, gradient in zip(masters, wide, strict=True):
        master.grad = gradient
    optimizer = torch.optim.AdamW(masters, fused=True)

    def call():
        if copied:
            torch._foreach_copy_(wide, gradients)
        if clip:
            torch.nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        optimizer.step()
        if copied:
            torch._foreach_copy_(weights, masters)

    return _on_torch_stream(call)


def torch_offloaded_step(shapes, dtype, clip):
    return torch_step(shapes, dtype, clip, home="cpu")


def _on_torch_tensors(make_optimizer, shapes):
    """Step torch's parameters from gradients that lie elsewhere each time, as after a backward."""
    parameters = [tensor.requires_grad_() for tensor in _torch_tensors(shapes, "float32")]
    gradients = itertools.cycle([_torch_tensors(shapes, "float32") for _ in range(2)])
    optimizer = make_optimizer(parameters)

    def call():
        for parameter, gradient in zip(parameters, next(gradients), strict=True):
            parameter.grad = gradient
        optimizer.step()

    return _on_torch_stream(call)


def ours_on_torch_tensors(name, shapes):
    import oarlock as ol

    return _on_torch_tensors(lambda given: getattr(ol.optimizer, name)(parameters=given), shapes)


def torch_own(**options):
    def setup(name, shapes):
        import torch

        return _on_torch_tensors(lambda given: getattr(torch.optim, name)(given, **options), shapes)

    return setup


def jax_step(shapes, dtype, clip):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the other libraries share the card
    import jax
    import optax

    assert jax.default_backend() == "gpu", "JAX is installed without its CUDA plugin"
    rule = optax.chain(*[optax.clip_by_global_norm(1.0)] * clip, optax.adamw(1e-3))
    arrays = _host_arrays(shapes, dtype)
    return _steps.jitted_rule(rule, arrays, arrays, dtype != "float32", REPEATS)


def device_copy(shapes, dtype, clip):
    """Move as many bytes as float32 AdamW does, which reads 16 and writes 12 for each weight."""
    import cupy

    source, target = (cupy.ones(14 * sum(map(math.prod, shapes)), np.uint8) for _ in range(2))
    return _on_our_stream(lambda: target.data.copy_from_device_async(source.data, source.nbytes))


def our_product(side, dtype):
    import oarlock as ol

    x, y = _our_tensors([(side, side)] * 2, dtype)
    return _on_our_stream(lambda: ol.matmul_with_flatten(x, y))


def torch_product(side, dtype):
    x, y = _torch_tensors([(side, side)] * 2, dtype)
    return _on_torch_stream(lambda: x @ y)


def our_randperm(count):
    import oarlock as ol

    return _on_our_stream(lambda: ol.randperm(count, place="gpu"))


def torch_randperm(count):
    import torch

    return _on_torch_stream(lambda: torch.randperm(count, device="cuda"))


_STEPS = {"oarlock": our_step, "torch fused": torch_step, "optax": jax_step}
_IN_TORCH = {"oarlock": ours_on_torch_tensors, "torch fused": torch_own(fused=True)}
WORKLOADS = [
    Workload(
        "10 AdamW steps, 124M",
        _STEPS | {"limit": device_copy},
        (LARGE, "float32", False),
        target={"fastest": 1, "limit": 0.9},
    ),
    Workload("10 AdamW steps, 500 small tensors", _STEPS, (SMALL, "float32", False), target=2),
    Workload(
        "10 AdamW steps, bf16 + master + clip, 124M", _STEPS, (LARGE, "bfloat16", True), target=1.5
    ),
    Workload(
        "10 AdamW steps, 8-bit moments, 124M",
        {"oarlock": functools.partial(our_step, moment_bits=8), "torch fused": torch_step},
        (LARGE, "float32", False),
        target=1.5,
    ),
    Workload(
        "10 AdamW steps, in PyTorch, 500 small tensors", _IN_TORCH, ("AdamW", SMALL), target=2
    ),
    Workload("10 AdamW steps, in PyTorch, 39M, ragged", _IN_TORCH, ("AdamW", RAGGED)),
    Workload("10 AdamW steps, in PyTorch, tiny", _IN_TORCH, ("AdamW", _BLOCK[-4:])),
    Workload(
        "10 Muon steps, in PyTorch, 85M",
        {"oarlock": ours_on_torch_tensors, "torch": torch_own()},
        ("Muon", MATRICES),
    ),
    Workload(
        "10 AdamW steps, offloaded, 124M",
        {"oarlock": our_offloaded_step, "torch fused": torch_offloaded_step},
        (LARGE, "float32", False),
    ),
    *(
        Workload(
            f"10 products, 4096, {dtype}",
            {"oarlock": our_product, "torch": torch_product},
            (4096, dtype),
            target=0.95,
        )
        for dtype in ("float32", "bfloat16", "float16")
    ),
    *(
        Workload(
            f"10 products, {side}, float32",
            {"oarlock": our_product, "torch": torch_product},
            (side, "float32"),
        )
        for side in (64, 512)
    ),
    Workload(
        "10 randperms, 100M", {"oarlock": our_randperm, "torch": torch_randperm}, (10**8,), target=3
    ),
]
