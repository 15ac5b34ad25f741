"""Saving over an earlier file, and loading from the page cache.

Every save waits for the disk. Only Oarlock computes checksums, and verifies them when it loads.
"""

import importlib
import os
import tempfile
from functools import cache, partial

import numpy as np

from benchmarks import Workload

MODELS = {"100 MB in 24 arrays": (24, (1024, 1024)), "1,200 arrays of 4 KB": (1200, (32, 32))}


@cache
def folder():
    return tempfile.TemporaryDirectory()


def functions(name):
    """Return a library's save, its load, and what makes its tensor of an array."""
    if name == "safetensors":
        from safetensors.numpy import load_file, save_file

        return save_file, load_file, np.asarray
    library = importlib.import_module(name)
    return library.save, library.load, np.asarray if name == "oarlock" else library.as_tensor


def saving(name, count, shape):
    save, _, tensor = functions(name)
    random = np.random.default_rng(0)
    state = {f"layer{i}.weight": tensor(random.random(shape, np.float32)) for i in range(count)}
    path = os.path.join(folder().name, "checkpoint")

    def call():
        if name == "oarlock":
            return save(state, path)
        save(state, f"{path}.new")  # as Oarlock does, so that no crash can lose the checkpoint
        with open(f"{path}.new", "rb") as file:
            os.fsync(file.fileno())
        return os.replace(f"{path}.new", path)

    return call


def loading(name, count, shape):
    saving(name, count, shape)()
    return partial(functions(name)[1], os.path.join(folder().name, "checkpoint"))


WORKLOADS = [
    Workload(
        f"{verb}, {model}",
        {name: partial(setup, name) for name in ("oarlock", "torch", "paddle", "safetensors")},
        sizes,
        target=1,
    )
    for verb, setup in (("save", saving), ("load", loading))
    for model, sizes in MODELS.items()
]
