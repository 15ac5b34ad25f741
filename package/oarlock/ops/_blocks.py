"""Running a formula of several steps on large arrays a block at a time.

Its temporaries then stay in the cache, where whole ones would each be fresh pages of memory.
Threads would only slow it, since they would hand the GIL over at every step.
"""

import numpy as np

from oarlock._dtypes import Array
from oarlock.autograd._primitive import Formula, Namespace

_BLOCK = 2**16
_LARGE = 4 * _BLOCK


def in_blocks(formula: Formula) -> Formula:
    """Wrap ``formula(xp, *arrays)``, which works on elements, or along an ``axis`` that it takes.

    Its result must have the shape and type of the first array.
    """

    def run(xp: Namespace, *arrays: Array, **axis: int) -> Array:
        first = arrays[0]
        if first.size < _LARGE or not _can_split(arrays, axis.get("axis", first.ndim - 1)):
            return formula(xp, *arrays, **axis)
        width = first.shape[-1] if axis else 1
        result = np.empty_like(first)
        shape, along = ((-1, width), {"axis": 1}) if axis else ((-1,), {})
        target, *sources = (array.reshape(shape) for array in (result, *arrays))
        height = max(_BLOCK // width, 1)
        for top in range(0, len(target), height):
            parts = (source[top : top + height] for source in sources)
            target[top : top + height] = formula(np, *parts, **along)
        return result

    return run


def _can_split(arrays: tuple[Array, ...], axis: int) -> bool:
    return axis == arrays[0].ndim - 1 and all(
        type(array) is np.ndarray and array.shape == arrays[0].shape and array.flags.c_contiguous
        for array in arrays
    )
