"""The host's share of L-BFGS: the algebra of its pairs, and single passes over long vectors.

``products`` is an upper triangle of float64, with the oldest pair first. An array "by row" has the
order of the rings instead, where the oldest pair is at ``oldest``.
"""

from oarlock._dtypes import Array
from oarlock._kernels.polynomials import bits_of, float_of
from oarlock._runtime.compiler import kernel, scalar


@scalar
def _row_of(age: int, oldest: int, count: int) -> int:
    row = age + oldest
    return row - count if row >= count else row


@kernel(_nrt=False)
def add_pair(
    products: Array,
    projections: Array,
    by_row: Array,
    oldest: int,
    new_products: Array,
    new_projections: Array,
) -> None:
    """Fill in all that the earlier pairs give, from each move times the new gradient, by row.

    If the new arrays are no longer than the old, the oldest pair is dropped.
    """
    count, newest = len(projections), len(new_projections) - 1
    dropped = count - newest
    for age in range(newest):
        source, target = products[age + dropped, dropped:], new_products[age]
        for column in range(newest):
            target[column] = source[column]
        new_projections[age] = by_row[_row_of(age + dropped, oldest, count)]
        target[newest] = new_projections[age] - projections[age + dropped]


@kernel(_nrt=False, fastmath={"reassoc"})
def first_loop(
    products: Array, projections: Array, oldest: int, solution: Array, by_row: Array
) -> None:
    """Solve ``products @ solution = projections``, and write the solution by row too."""
    count = len(projections)
    for age in range(count - 1, -1, -1):
        later, known = products[age, age + 1 :], solution[age + 1 :]
        total = 0.0
        for index in range(len(known)):
            total += later[index] * known[index]
        solution[age] = (projections[age] - total) / products[age, age]
        by_row[_row_of(age, oldest, count)] = solution[age]


@kernel(_nrt=False)
def second_loop(products: Array, first: Array, oldest: int, by_row: Array) -> None:
    """Solve ``products.T @ x = diagonal * first + by_row`` into ``by_row``, using up ``first``."""
    count = len(first)
    for age in range(count):
        first[age] = products[age, age] * first[age] + by_row[_row_of(age, oldest, count)]
    for age in range(count):
        found = first[age] / products[age, age]
        by_row[_row_of(age, oldest, count)] = found
        later, wanted = products[age, age + 1 :], first[age + 1 :]
        for index in range(len(wanted)):
            wanted[index] -= later[index] * found


@kernel(_nrt=False)
def peak(vector: Array) -> float:
    """Return the largest magnitude in a vector that is not empty. NaN's bits are the largest."""
    top = bits_of(abs(vector[0]))
    for index in range(len(vector)):
        top = max(top, bits_of(abs(vector[index])))
    return float(float_of(top))
