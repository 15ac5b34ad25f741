"""A new process that imports a library and takes one step."""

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


def run(program, **variables):
    subprocess.run([sys.executable, "-c", program], env=os.environ | variables, check=True)


def with_no_cache():
    with tempfile.TemporaryDirectory() as folder:
        run(OURS, OARLOCK_CACHE_DIR=folder)


def workload(name, ours, theirs, target=None):
    return Workload(
        name, {"oarlock": lambda: ours, "torch": lambda: lambda: run(theirs)}, (), target
    )


WORKLOADS = [
    workload("import", lambda: run("import oarlock"), "import torch"),
    workload("import and first step, warm cache", lambda: run(OURS), TORCH, 3),
    workload("import and first step, empty cache", with_no_cache, TORCH, 1),
]
