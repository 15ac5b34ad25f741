"""``matmul_with_flatten``, alone and with both gradients. A shape is rows x inner x columns."""

from functools import partial

import ml_dtypes
import numpy as np

from benchmarks import Workload


def matrices(dtype, rows, inner, columns):
    """Return the two factors and the gradient of their product."""
    generator = np.random.default_rng(0)
    kind = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    shapes = [(rows, inner), (inner, columns), (rows, columns)]
    return [generator.standard_normal(shape).astype(kind) for shape in shapes]


def with_gradients(multiply, x, y, g):
    """Return the call for a library with autograd, whose tensors all spell this the same way."""

    def call():
        x.grad = y.grad = None
        multiply(x, y).backward(g)

    return call


def ours(gradients, *case):
    import oarlock as ol

    x, y, g = map(ol.to_tensor, matrices(*case))
    if not gradients:
        return partial(ol.matmul_with_flatten, x, y)
    x.stop_gradient = y.stop_gradient = False
    return with_gradients(ol.matmul_with_flatten, x, y, g)


def with_torch(gradients, dtype, *shape):
    import torch

    x, y, g = (torch.from_numpy(m).to(getattr(torch, dtype)) for m in matrices("float64", *shape))
    if not gradients:
        return partial(torch.mm, x, y)
    return with_gradients(torch.mm, x.requires_grad_(), y.requires_grad_(), g)


def with_paddle(gradients, *case):
    import paddle

    x, y, g = map(paddle.to_tensor, matrices(*case))
    if not gradients:
        return partial(paddle.matmul, x, y)
    x.stop_gradient = y.stop_gradient = False

    def call():
        x.clear_gradient(False)
        y.clear_gradient(False)
        paddle.matmul(x, y).backward(g)

    return call


def with_jax(gradients, dtype, *shape):
    import jax

    jax.config.update("jax_enable_x64", dtype == "float64")
    x, y, g = map(jax.numpy.asarray, matrices(dtype, *shape))

    def both(x, y, g):
        product, pull_back = jax.vjp(jax.numpy.matmul, x, y)
        return product, pull_back(g)

    compiled, operands = (
        jax.jit(both if gradients else jax.numpy.matmul),
        (x, y, g)[: 2 + gradients],
    )
    return lambda: jax.block_until_ready(compiled(*operands))


def with_numpy(gradients, *case):
    """NumPy has BLAS for float32 and float64 only, so 16-bit matrices go through float32."""
    x, y, g = matrices(*case)
    if x.itemsize > 2:
        return (lambda: (x @ y, g @ y.T, x.T @ g)) if gradients else (lambda: x @ y)

    def call():
        wide_x, wide_y = x.astype(np.float32), y.astype(np.float32)
        products = [wide_x @ wide_y]
        if gradients:
            wide_g = g.astype(np.float32)
            products += [wide_g @ wide_y.T, wide_x.T @ wide_g]
        return [product.astype(x.dtype) for product in products]

    return call


def float32_blas(gradients, dtype, *shape):
    return with_numpy(gradients, "float32", *shape)


def workload(dtype, shape, target=None, gradients=False):
    setups = {"oarlock": ours, "torch": with_torch, "jax": with_jax, "numpy": with_numpy}
    if dtype in ("float32", "float64"):  # Paddle has no 16-bit product for a CPU
        setups["paddle"] = with_paddle
    if dtype == "float16" and np.prod(shape) > 10**8:
        # Without float16 instructions, one such call takes torch seconds.
        del setups["torch"]
        setups["limit"] = float32_blas
    name = f"matmul{' and gradients' * gradients}, {dtype}, {'x'.join(map(str, shape))}"
    return Workload(name, setups, (gradients, dtype, *shape), target)


SMALL = [(12, 1024, 1024), (96, 256, 256)]
LARGE = (1024, 768, 3072)
RAGGED = (333, 1001, 777)
FEW_ROWS = [(12, 1024, 1024), (27, 700, 1500)]

WORKLOADS = [
    workload("float64", LARGE, 1),
    workload("float32", (32, 64, 128), {"torch": 1}),
    *(workload(dtype, shape, 1.2) for dtype in ("float32", "float64") for shape in FEW_ROWS),
    *(workload("float32", shape, 1) for shape in [SMALL[1], RAGGED, LARGE, (1, 4096, 4096)]),
    workload("float32", FEW_ROWS[0], 1.2, gradients=True),
    *(workload("bfloat16", shape, 1.25) for shape in SMALL),
    *(workload("bfloat16", shape, 1) for shape in [LARGE, (2048, 2048, 2048)]),
    *(workload("bfloat16", shape) for shape in [RAGGED, (1, 4096, 4096)]),
    *(workload("float16", shape, 2) for shape in SMALL),
    *(workload("float16", shape, {"limit": 0.9}) for shape in [LARGE, RAGGED]),
    workload("float32", LARGE, 1, gradients=True),
    workload("bfloat16", LARGE, 1, gradients=True),
    workload("float16", LARGE, {"limit": 0.9}, gradients=True),
    *(workload(dtype, SMALL[1], gradients=True) for dtype in ["float32", "bfloat16", "float16"]),
]
