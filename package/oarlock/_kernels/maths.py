"""The functions of one number that an operation's formula may call.

These bodies serve the simulator and arrays of integers. Kernels get those of `polynomials`.
"""

from typing import Any, TypeAlias

import numpy as np

#: A float32 or a float64.
Real: TypeAlias = Any

# Python's own numbers would make float32 arithmetic float64.
ZERO, ONE, TWO = np.float32(0), np.float32(1), np.float32(2)


def exp(x: Real) -> Real:
    return np.exp(x)


def decay(x: Real) -> Real:
    """Return `exp` of a number that is not positive, sooner. A subnormal result may be zero."""
    return np.exp(x)


def log(x: Real) -> Real:
    return np.log(x)


def tanh(x: Real) -> Real:
    return np.tanh(x)


def sqrt(x: Real) -> Real:
    return np.sqrt(x)


def absolute(x: Real) -> Real:
    return abs(x)


def power(x: Real, y: Real) -> Real:
    return x**y
