"""The recent moves and changes of gradient, which stand for the inverse Hessian."""

import dataclasses
import functools
import math

import numpy as np

from oarlock._dtypes import Array, DType, float64
from oarlock._runtime import devices, lazy

_KERNELS = "_kernels.quasi_newton"


def _on_host(vector: Array) -> Array:
    return np.array(devices.move(vector, "cpu"), float64)


@dataclasses.dataclass
class History:
    """Pairs of a move and the change of gradient over it, in the rows of two rings.

    Knowing the products of the pairs, each loop of the usual recursion is one small triangular
    solve between two matrix-vector products, whatever the number of pairs.
    """

    #: Where the latest direction was asked for, and the gradient there.
    point: Array
    gradient: Array
    moves: Array
    changes: Array
    #: Oldest first: ``products[i, j]`` is move i times change j, for j from i on.
    products: Array
    #: Oldest first: each move times ``gradient``.
    projections: Array
    oldest: int = 0

    @classmethod
    def starting_at(cls, point: Array, gradient: Array) -> "History":
        """Return a history with no pairs."""
        return cls(point, gradient, point[None][:0], point[None][:0], np.zeros((0, 0)), np.zeros(0))

    @classmethod
    def of_pairs(
        cls, point: Array, gradient: Array, moves: Array, changes: Array, diagonal: Array
    ) -> "History":
        """Return a history of these rows, oldest first, given the product of each pair."""
        products = np.triu(_on_host(moves @ changes.T), 1) + np.diag(diagonal)
        return cls(point, gradient, moves, changes, products, _on_host(moves @ gradient))

    def relocate(self, place: str, dtype: DType) -> None:
        """Keep the long arrays in this place and type."""
        for name in ("point", "gradient", "moves", "changes"):
            setattr(self, name, devices.move(getattr(self, name), place).astype(dtype, copy=False))

    @functools.cached_property
    def curvature(self) -> float:
        """The size of the Hessian along the newest pair, or 0 if there is none."""
        if not len(self.products):
            return 0.0
        newest = self.changes[self.rows()[-1]]
        return float(newest @ newest) / float(self.products[-1, -1])

    def rows(self) -> Array:
        """Return the row of each pair, oldest first."""
        count = len(self.products)
        return (np.arange(count) + self.oldest) % max(count, 1)

    def _free_row(self, limit: int) -> int:
        count = len(self.products)
        if count == limit:
            row = self.oldest
            self.oldest = (self.oldest + 1) % limit
            return row
        if count == len(self.moves):
            place = devices.place_of(self.point)
            fewest = 128 if place == "cpu" else 2  # only on the host do unused rows cost no memory
            shape = min(max(2 * count, fewest), limit), len(self.point)
            for name in ("moves", "changes"):
                ring = devices.empty(shape, self.point.dtype, place)
                ring[:count] = getattr(self, name)
                setattr(self, name, ring)
        return count

    @np.errstate(all="ignore")
    def advance(
        self,
        point: Array,
        gradient: Array,
        limit: int,
        *,
        move: Array | None = None,
        least: float | None = None,
    ) -> bool:
        """Go on to a new point, and say whether the pair that leads there was kept.

        It is if its product is above ``least``, by default a tiny share of the product of its
        lengths. The move is by default the difference of the points.
        """
        move = point - self.point if move is None else move
        change = gradient - self.gradient
        count = len(self.products)
        curvature = float(move @ change)
        by_row = devices.move(self.moves[:count] @ gradient, "cpu")
        square = float(change @ change)
        least = 1e-10 * math.sqrt(square * float(move @ move)) if least is None else least
        kept = bool(square) and least < curvature < math.inf
        if kept:
            size = min(count + 1, limit)
            products = np.zeros((size, size))
            projections = np.empty(size)
            lazy.module(_KERNELS).add_pair(
                self.products, self.projections, by_row, self.oldest, products, projections
            )
            products[-1, -1] = curvature
            projections[-1] = float(move @ gradient)
            row = self._free_row(limit)
            self.moves[row] = move
            self.changes[row] = change
            self.products = products
            self.curvature = square / curvature
        else:
            projections = by_row[self.rows()].astype(float64)
        self.point = point
        self.gradient = gradient
        self.projections = projections
        return kept

    @np.errstate(all="ignore")
    def direction(self, scale: float | None = None) -> Array:
        """Return minus the gradient times the estimate of the inverse Hessian.

        The estimate starts from ``scale`` times the identity: by default, 1 over `curvature`.
        """
        count = len(self.products)
        if not count:
            return -self.gradient if scale is None else -scale * self.gradient
        kernels = lazy.module(_KERNELS)
        moves, changes = self.moves[:count], self.changes[:count]
        place = devices.place_of(moves)
        first = np.empty(count)
        by_row = np.empty(count, moves.dtype)
        kernels.first_loop(self.products, self.projections, self.oldest, first, by_row)
        direction: Array = devices.move(by_row, place) @ changes
        direction -= self.gradient
        direction *= 1 / self.curvature if scale is None else scale
        by_row = devices.move(changes @ direction, "cpu")
        kernels.second_loop(self.products, first, self.oldest, by_row)
        direction -= devices.move(by_row, place) @ moves
        return direction
