"""A state with every kind of value, an exact comparison, and a writer that follows the guide."""

import json
import subprocess
import sys
import zlib

import numpy as np

from oarlock.tensor import Tensor
from tests.processes import environment

DTYPES = ["float64", "float32", "float16", "bfloat16", "bool"] + [
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
]


def everything():
    """Return what ``version1.safetensors`` holds. Neither may ever change."""
    return {
        "arrays": {name: np.arange(6).reshape(2, 3).astype(name) for name in DTYPES},
        "shapes": [np.array(2.5), np.zeros((0, 4), np.float32)],
        "tensor": Tensor([1.5, -2.0]),
        "scalars": (np.float64(0.1), np.float32(0.1), np.int64(-7), np.True_),
        "numbers": [0, -1, 2**127, 0.1, 1.0, -0.0, 5e-324, np.inf, -np.inf, np.nan, True],
        "text": ["", 'a "b"\n\\', "\u00e9\U0001f6a3"],
        0: {1: None, "1": {}, "tuple": (), "array": []},
    }


def assert_same(actual, expected):
    """Require the same types, order and bits throughout."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif hasattr(expected, "__array__"):
        a, b = np.asarray(actual), np.asarray(expected)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    else:
        assert repr(actual) == repr(expected)


def forge(tree, entries, data=b"", version=1):
    """Build a file with right checksums from the documented format alone. ``tree`` is JSON text."""
    table = "".join(f",{json.dumps(name)}:{json.dumps(entry)}" for name, entry in entries.items())
    rest = f'","oarlock.tree":{json.dumps(tree)}}}{table}}}'
    parts = [rest.encode(), *(data[i : i + 2**20] for i in range(0, len(data), 2**20))]
    sums = "".join(f"{zlib.crc32(part):08x}" for part in parts)
    header = f'{{"__metadata__":{{"oarlock.version":"{version}","oarlock.crc32":"{sums}{rest}'
    return len(header).to_bytes(8, "little") + header.encode() + data


def python(*arguments):
    """Start an interpreter that can import Oarlock and these tests."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment(OMP_NUM_THREADS="2"),
        stdout=subprocess.PIPE,
        text=True,
    )
