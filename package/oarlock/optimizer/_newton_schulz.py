"""The iteration that brings the singular values of Muon's directions near 1."""

import dataclasses
import math

import numpy as np

from oarlock._dtypes import Array, DType
from oarlock._kernels import gemm
from oarlock._runtime import devices


def _add_to_diagonals(squares: Array, value: float) -> Array:
    count, side, _ = squares.shape
    diagonals = squares.reshape(count, side * side)[:, :: side + 1]
    devices.namespace(squares).add(diagonals, np.float64(value), out=diagonals, casting="unsafe")
    return squares


@dataclasses.dataclass(frozen=True)
class NewtonSchulz:
    """One setting of the iteration. Equal ones may be run together, on a stack of directions."""

    coefficients: tuple[float, float, float]
    steps: int
    epsilon: float
    dtype: DType
    #: The rows of the matrix that a direction is flattened to.
    rows: int

    @property
    def unit(self) -> float:
        """The factor on X that turns the last coefficient into 1, where there is one."""
        quintic = self.coefficients[2]
        return math.sqrt(math.sqrt(quintic)) if quintic > 0 else 1.0

    def _normalize(self, stack: Array) -> None:
        """Scale each matrix to a norm of `unit`."""
        xp = devices.namespace(stack)
        if xp is np:
            peaks = np.maximum(stack.max((1, 2)), -stack.min((1, 2)))
        else:  # a GPU gives each result of a reduction one block of threads, so rows come first
            peaks = abs(stack).max(2).max(1)
        peaks = xp.maximum(peaks, max(self.epsilon, 1e-30))
        stack *= (1 / peaks)[:, None, None]  # so that the squares cannot overflow
        squares = np.einsum("bij,bij->bi", stack, stack) if xp is np else (stack * stack).sum(2)
        norms = xp.maximum(xp.sqrt(squares.sum(1)), self.epsilon / peaks)
        stack *= (self.unit / xp.maximum(norms, 1e-30))[:, None, None]

    @np.errstate(all="ignore")
    def __call__(self, directions: Array) -> Array:
        """Return a new stack, `unit` times the result of the iteration. The old is overwritten.

        In those units a round is ``X = (A (A + b I) + a I) X`` with ``A = X X^T``, so that between
        the products only diagonals change.
        """
        a, b, c = self.coefficients
        stack = directions.reshape(len(directions), self.rows, -1)
        tall = stack.shape[1] > stack.shape[2]
        dtype = self.dtype
        self._normalize(stack)
        x = stack.astype(dtype)
        for _ in range(self.steps):
            pair = (x.swapaxes(1, 2), x) if tall else (x, x.swapaxes(1, 2))
            gram = gemm.stacked_matmul(*pair, symmetric=True)
            inner = gram.copy() if c > 0 else (gram * c).astype(dtype)
            inner = _add_to_diagonals(inner, b / self.unit**2)
            factor = _add_to_diagonals(gemm.stacked_matmul(gram, inner, symmetric=True), a)
            x = gemm.stacked_matmul(x, factor) if tall else gemm.stacked_matmul(factor, x)
        return x.reshape(directions.shape)
