"""The element types that Oarlock computes in."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

#: A NumPy array, or on a GPU a CuPy array, which has the same interface.
Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

float64: DType = np.dtype(np.float64)
float32: DType = np.dtype(np.float32)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
int64: DType = np.dtype(np.int64)
int32: DType = np.dtype(np.int32)
int16: DType = np.dtype(np.int16)
int8: DType = np.dtype(np.int8)
uint8: DType = np.dtype(np.uint8)

#: The floats that share one scale when they are stored as 8-bit codes.
BLOCK = 256
#: The largest magnitude that can be stored so: no rounding makes it infinite.
LARGEST_CODED = 1.75 * 2.0**127

#: Each float type, and the type in which its arithmetic is done.
COMPUTE: dict[DType, DType] = {
    float64: float64,
    float32: float32,
    float16: float32,
    bfloat16: float32,
}
FLOAT_NAMES = "float64, float32, float16 or bfloat16"


def is_real(dtype: DType) -> bool:
    """Say whether the type holds integers or real floats (NumPy gives bfloat16 no kind)."""
    return dtype.kind in "iuf" or dtype == bfloat16
