"""A new process that imports a library and takes one step."""

import compileall
import importlib.util
import os
import subprocess
import sys
import tempfile

from benchmarks import Workload

OURS = """
import numpy as np, oarlock as ol
w = np.ones(100, np.float32)
ol.optimizer.AdamW(parameters=[w]).apply_gradients([(w, np.ones_like(w))])
"""
TORCH = """
import torch
w = torch.ones(100, requires_grad=True)
w.grad = torch.ones(100)
torch.optim.AdamW([w], fused=True).step()
"""
PADDLE = """
import paddle
w = paddle.create_parameter([100], "float32")
w.grad = paddle.ones([100])
paddle.optimizer.AdamW(parameters=[w]).step()
"""
OPTAX = """
import jax, optax
w, rule = jax.numpy.ones(100), optax.adamw(1e-3)
jax.jit(lambda w: optax.apply_updates(w, rule.update(w, rule.init(w), w)[0]))(w).block_until_ready()
"""


def run(program, **variables):
    subprocess.run([sys.executable, "-c", program], env=os.environ | variables, check=True)


def with_no_cache():
    with tempfile.TemporaryDirectory() as folder:
        run(OURS, OARLOCK_CACHE_DIR=folder)


def installed(call):
    """Give a checkout the bytecode that pip gives each peer, and return a call."""
    (folder,) = importlib.util.find_spec("oarlock").submodule_search_locations
    compileall.compile_dir(folder, quiet=1)
    return call


def workload(name, ours, theirs, target=None):
    peers = {label: lambda text=text: lambda: run(text) for label, text in theirs.items()}
    return Workload(name, {"oarlock": lambda: installed(ours), **peers}, (), target)


STEPS = {"torch": TORCH, "paddle": PADDLE, "optax": OPTAX}
WORKLOADS = [
    workload("import", lambda: run("import oarlock"), {name: f"import {name}" for name in STEPS}),
    workload("import and first step, warm cache", lambda: run(OURS), STEPS, 3),
    workload("import and first step, empty cache", with_no_cache, STEPS, 1),
]
