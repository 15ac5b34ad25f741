"""The 16-bit codecs against NumPy and ml_dtypes, on this CPU and on one with no extensions."""

import numpy as np
import pytest

from oarlock import bfloat16, float16
from oarlock._kernels import codecs
from oarlock._runtime.compiler import kernel
from tests.processes import python

CODECS = {
    float16: (codecs.from_float16, codecs.to_float16),
    bfloat16: (codecs.from_bfloat16, codecs.to_bfloat16),
}
EVERY = np.arange(2**16, dtype=np.uint16)


def mapped(function, values, dtype):
    @kernel
    def loop(values, out):
        for index in range(len(values)):
            out[index] = function(values[index])

    out = np.empty(len(values), dtype)
    loop(values, out)
    return out


@pytest.mark.parametrize("dtype", CODECS, ids=str)
@np.errstate(all="ignore")
def test_every_value_and_every_tie_converts_as_the_reference_does(dtype):
    widen, narrow = CODECS[dtype]
    exact = EVERY.view(dtype).astype(np.float32)
    np.testing.assert_array_equal(mapped(widen, EVERY, np.float32), exact)
    ties = exact[:-1] / 2 + exact[1:] / 2
    noise = np.random.default_rng(0).integers(2**32, size=10**5, dtype=np.uint32).view(np.float32)
    values = np.concatenate(
        [exact, ties, np.nextafter(ties, 0), np.nextafter(ties, ties * 2), noise]
    )
    got = mapped(narrow, values, np.uint16).view(dtype).astype(np.float32)
    np.testing.assert_array_equal(got, values.astype(dtype).astype(np.float32))


def test_the_portable_codecs_do_too():
    arguments = "-m", "pytest", "-p", "no:cacheprovider", __file__, "-k", "every_value"
    assert "2 passed" in python(*arguments, NUMBA_CPU_NAME="generic")
