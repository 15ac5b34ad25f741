"""The same training on the CPU and on the GPU, and how near the two must end."""

import functools

import ml_dtypes
import numpy as np
import pytest

import oarlock as ol
from oarlock._dtypes import COMPUTE
from oarlock._runtime import devices
from tests.optimizer.common import normal, train

put = functools.partial(devices.move, place="gpu")
each_home = pytest.mark.parametrize("offload", [False, True], ids=["resident", "offloaded"])
#: On the simulator, the first has two chunks, and both whole vectors and a tail.
SHAPES = [(43,), (3, 2)]


def fetch(array):
    return np.array(devices.move(array, "cpu"))


def moved(gradient):
    if isinstance(gradient, ol.SparseRows):
        return ol.SparseRows(put(gradient.rows), put(gradient.values))
    return None if gradient is None else put(gradient)


def assert_near(actual, expected):
    """Allow a few roundings in the type computed in, which may tip one in the type stored."""
    actual, expected = fetch(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    stored, real = (float(ml_dtypes.finfo(t).eps) for t in (actual.dtype, COMPUTE[actual.dtype]))
    actual, expected = actual.astype(float), expected.astype(float)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=stored, atol=16 * real * scale)


def assert_same_state(actual, expected):
    for one, other in zip(actual._stepper.records, expected._stepper.records, strict=True):
        if "master_low" in other.state.arrays:
            assert_near(one.exact_weights(), other.exact_weights())
    actual, expected = actual.state_dict(), expected.state_dict()
    assert actual["skipped_steps"] == expected["skipped_steps"]
    assert actual["state"].keys() == expected["state"].keys()
    for name, state in expected["state"].items():
        found = actual["state"][name]
        assert (found.keys(), found["step"]) == (state.keys(), state["step"])
        for key in state.keys() - {"step", "master_low"}:
            assert_near(found[key], state[key])


class Pair:
    """One optimizer on each device, from the same weights."""

    def __init__(self, cls, dtype=ol.float32, shapes=SHAPES, arrange=list, **options):
        if cls is ol.optimizer.Muon:  # one round, and wide: bfloat16 would magnify a rounding
            options = {"ns_steps": 1, "ns_dtype": "float64"} | options
        if cls is ol.optimizer.Prodigy:  # its first steps would not move a 16-bit weight
            options = {"d0": 0.1} | options
        self.host = normal(shapes, 0, dtype)
        self.device = [put(weight) for weight in self.host]
        self.cpu = cls(0.125, parameters=arrange(self.host), **options)
        self.gpu = cls(0.125, parameters=arrange(self.device), **options)

    def step(self, gradients):
        self.cpu.apply_gradients(zip(self.host, gradients, strict=True))
        self.gpu.apply_gradients(zip(self.device, map(moved, gradients), strict=True))
        return self

    def train(self, steps=range(2)):
        train(self.cpu, self.host, steps)
        train(self.gpu, self.device, steps, put)
        return self

    def assert_agree(self):
        for actual, expected in zip(self.device, self.host, strict=True):
            assert_near(actual, expected)
        assert_same_state(self.gpu, self.cpu)
