"""Every optimizer, found through ``__all__``, and a short way to run one."""

import inspect

import numpy as np
import pytest

import oarlock as ol

_PUBLIC = [getattr(ol.optimizer, name) for name in ol.optimizer.__all__]
#: Those that step from given gradients, which is all but the ones that need a closure.
OPTIMIZERS = [
    cls
    for cls in _PUBLIC
    if ol.optimizer.Optimizer in getattr(cls, "__mro__", ())[1:]
    and "closure" not in inspect.signature(cls.step).parameters
]
ELEMENT_WISE = [cls for cls in OPTIMIZERS if "lazy_mode" in inspect.signature(cls).parameters]
DTYPES = [ol.float64, ol.float32, ol.float16, ol.bfloat16]

each_optimizer = pytest.mark.parametrize("cls", OPTIMIZERS, ids=lambda cls: cls.__name__)
each_element_wise = pytest.mark.parametrize("cls", ELEMENT_WISE, ids=lambda cls: cls.__name__)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def normal(shapes, seed, dtype=np.float32):
    random = np.random.default_rng(seed)
    return [np.asarray(random.standard_normal(shape)).astype(dtype) for shape in shapes]


def gradients_for(weights, step):
    return normal([weight.shape for weight in weights], 100 + step, weights[0].dtype)


def train(optimizer, weights, steps=range(3), arrange=lambda gradient: gradient):
    """Step with gradients that depend on the shapes and the step alone, and return the weights."""
    for step in steps:
        gradients = map(arrange, gradients_for(weights, step))
        optimizer.apply_gradients(zip(weights, gradients, strict=True))
    return weights


def trained(cls, weights, **options):
    return train(cls(0.01, parameters=weights, **options), weights)


def masters_of(optimizer, index=0):
    """Return a parameter with the bits that its 16-bit type lacks."""
    optimizer._stepper.synchronize()
    return optimizer._stepper.records[index].exact_weights()


def assert_identical(actual, expected):
    """Compare nested dicts and lists of arrays and numbers bit for bit."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_identical(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_identical(one, other)
    else:
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes()
