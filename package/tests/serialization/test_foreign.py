"""Safetensors files from other programs."""

import io
import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import oarlock as ol
from tests.optimizer.common import assert_identical

TYPES = [bool, "u1", "i2", "u4", "i8", "f2", "f4", "f8", "c8", ol.bfloat16]


def by_hand(entries, data, padding=b""):
    header = padding + json.dumps(entries, indent=1).encode()
    return io.BytesIO(len(header).to_bytes(8, "little") + header + data)


def entry(dtype, shape, start, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_every_type_and_shape_comes_back_in_a_dict(metadata, tmp_path):
    arrays = {f"layer.{np.dtype(kind)}": np.arange(6).reshape(2, 3).astype(kind) for kind in TYPES}
    arrays |= {"scalar": np.array(2.5), "empty": np.zeros((0, 4)), "large": np.arange(400_000.0)}
    safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors", metadata)
    assert_identical(ol.load(tmp_path / "model.safetensors"), arrays)


def test_a_file_with_no_arrays_is_an_empty_dict():
    assert ol.load(io.BytesIO(safetensors.numpy.save({}))) == {}


def test_the_header_may_be_spaced_and_in_any_order():
    entries = {
        "b": entry("U8", [1], 2, 3),
        "z": entry("F32", [0], 2, 2),
        "a": entry("U8", [2], 0, 2),
    }
    loaded = ol.load(by_hand(entries | {"__metadata__": None}, b"\1\2\3", padding=b" "))
    assert [(name, array.tolist()) for name, array in loaded.items()] == [
        ("b", [3]),
        ("z", []),
        ("a", [1, 2]),
    ]


def test_eight_bit_floats_keep_their_type():
    (array,) = ol.load(by_hand({"w": entry("F8_E4M3", [2], 0, 2)}, b"\x38\xc0")).values()
    assert (array.dtype, array.tolist()) == (ml_dtypes.float8_e4m3fn, [1, -2])


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"w": entry("U8", [2**40], 0, 2**40)}, "truncated"),
        ({"w": entry("U8", [1], 0, 1)}, "follow its last array"),
        ({"w": entry("U8", [2], 0, 2), "v": entry("U8", [2], 0, 2)}, "damaged"),
        ({"w": entry("F9", [2], 0, 2)}, "damaged"),
        ({"w": 3}, "damaged"),
        ({"w": entry("F4", [4], 0, 2)}, "unsupported"),
    ],
)
def test_a_bad_one_is_refused(entries, message):
    with pytest.raises(ValueError, match=message):
        ol.load(by_hand(entries, b"\1\2"))


def test_damage_does_not_make_a_checkpoint_pass_for_one():
    ol.save({"w": np.ones(2)}, file := io.BytesIO())
    with pytest.raises(ValueError, match="damaged"):
        ol.load(io.BytesIO(file.getvalue().replace(b"oarlock.version", b"Oarlock.version")))
