"""Complex arrays, which are updated as pairs of reals."""

import dataclasses
from typing import cast

from oarlock._dtypes import Array
from oarlock.tensor._convert import COMPLEX, as_reals


@dataclasses.dataclass
class ForComplex:
    """What was given as a complex parameter's gradient, and has yet to be checked."""

    gradient: object


def gradient_for(pairs: Array, gradient: object) -> object:
    """Return what stands for the gradient of a complex array, given that array's pairs of reals."""
    is_alike = type(gradient) is type(pairs)
    array = cast(Array, gradient)
    if is_alike and array.dtype in COMPLEX and array.shape == pairs.shape[:-1]:
        return as_reals(array)
    return None if gradient is None else ForComplex(gradient)
