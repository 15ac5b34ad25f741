"""What is saved comes back whole, in a file that other programs can read."""

import gc
import gzip
import io
import json
import tracemalloc
import weakref
from collections import OrderedDict, namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import oarlock as ol
from oarlock.serialization import _container
from oarlock.tensor import Parameter, Tensor
from tests.processes import python
from tests.serialization.common import DTYPES, assert_same, everything, forge


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def round_trip(obj, **options):
    file = io.BytesIO()
    ol.save(obj, file)
    file.seek(0)
    return ol.load(file, **options)


@st.composite
def arrays(draw):
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    size = int(np.prod(shape)) * dtype.itemsize
    return np.frombuffer(draw(st.binary(min_size=size, max_size=size)), dtype).reshape(shape).T


KEYS = st.integers() | st.text(max_size=3) | st.sampled_from(["0", "a.a", "a", "__metadata__"])
TREES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | arrays(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(TREES)
def test_any_nest_comes_back_bit_for_bit(obj):
    assert_same(round_trip(obj), obj)


def test_every_kind_of_value_comes_back_from_a_file(path):
    ol.save(everything(), path)
    assert_same(ol.load(str(path)), everything())


def test_the_kept_version_1_file_loads():
    assert_same(ol.load(Path(__file__).with_name("version1.safetensors")), everything())


BASE = np.arange(24.0).reshape(4, 6)


@pytest.mark.parametrize(
    "array",
    [
        BASE.T,
        BASE[::-1, ::2],
        BASE[:, 1],
        np.broadcast_to(BASE[0], (3, 6)),
        BASE.astype(">f4"),
        BASE.astype(ol.bfloat16).T,
        BASE.astype(np.longlong),
        np.frombuffer(bytes(17), "f8", offset=1),
    ],
    ids=[
        "transposed",
        "strided",
        "column",
        "broadcast",
        "big-endian",
        "bfloat16",
        "longlong",
        "unaligned",
    ],
)
def test_any_layout_loads_as_a_writable_array_of_its_own(array):
    loaded = round_trip(array)
    assert_same(loaded, array.astype(array.dtype.newbyteorder("=")))
    assert all(loaded.flags[flag] for flag in ("C", "WRITEABLE", "ALIGNED", "OWNDATA"))


@pytest.mark.parametrize("size", [2**20 - 1, 2**20, 2**20 + 1, 5 * 2**20 + 5])
def test_arrays_may_straddle_the_checksum_blocks(path, size):
    random = np.random.default_rng(0)
    obj = [random.integers(0, 256, n, np.uint8) for n in (size - 7, 0, 7)]
    ol.save(obj, path)
    assert_same(ol.load(path), obj)


def test_arrays_whose_names_would_collide_stay_apart(path):
    keys = ["a.b", "a.b#2", 0, "0", "", "obj", "__metadata__", "\ud800", "?"]
    obj = {key: np.array([index]) for index, key in enumerate(keys)} | {"a": {"b": np.ones(2)}}
    ol.save(obj, path)
    assert_same(ol.load(path), obj)
    assert len(safetensors.numpy.load_file(path)) == len(obj)


def test_a_tied_weight_is_stored_once_and_stays_tied(path):
    weight = np.ones(10_000)
    ol.save({"input": weight, "output": weight}, path)
    loaded = ol.load(path)
    assert loaded["input"] is loaded["output"]
    assert path.stat().st_size < 1.1 * weight.nbytes


def test_a_parameter_loads_as_a_stopped_tensor_or_an_array():
    weight = Parameter(np.ones(3, np.float16))
    assert_same(round_trip(weight), Tensor(np.ones(3, np.float16)))
    assert round_trip(weight).stop_gradient
    assert_same(round_trip([weight], return_numpy=True), [np.ones(3, np.float16)])


def test_another_frameworks_tensor_loads_as_an_array():
    class Foreign:
        __dlpack__, __dlpack_device__ = BASE.T.__dlpack__, BASE.__dlpack_device__

    assert_same(round_trip(Foreign()), BASE.T)


def test_subclasses_load_as_the_plain_type():
    obj = OrderedDict({np.int64(1): namedtuple("Pair", "a b")(np.str_("x"), 2)})
    assert_same(round_trip(obj), {1: ("x", 2)})


def test_generators_resume_through_a_file():
    ours, numpys = ol.Generator(2**63 + 1), np.random.default_rng(3)
    saved = round_trip([ours.state_dict(), numpys.bit_generator.state])
    new_ours, new_numpys = ol.Generator(0), np.random.default_rng(0)
    new_ours.set_state_dict(saved[0])
    new_numpys.bit_generator.state = saved[1]
    assert new_ours.state_dict() == ours.state_dict()
    assert new_numpys.random() == numpys.random()


def test_a_compressed_stream_works_as_the_file(path):
    with gzip.open(path, "wb") as file:
        ol.save(everything(), file)
    with gzip.open(path) as file:
        assert_same(ol.load(file), everything())


def test_the_safetensors_library_reads_the_arrays_by_their_paths(path):
    ol.save(everything(), path)
    theirs = safetensors.numpy.load_file(path)
    for name, array in everything()["arrays"].items():
        assert_same(theirs[f"arrays.{name}"], array)


def test_every_array_is_aligned_in_the_file(path):
    ol.save([np.ones(1, dtype) for dtype in ("i1", "f2", "f4", "f8")], path)
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    assert [(start + header[str(i)]["data_offsets"][0]) % 2**i for i in range(4)] == [0] * 4


def test_a_file_built_from_the_documented_format_loads():
    array = np.arange(300_000, dtype="<i4")
    entry = {"dtype": "I32", "shape": [array.size], "data_offsets": [0, array.nbytes]}
    content = forge(
        '{"dict":[[7,{"tuple":[{"array":"w"},{"float":"inf"}]}]]}', {"w": entry}, array.tobytes()
    )
    assert_same(ol.load(io.BytesIO(content)), {7: (array, np.inf)})


def test_contiguous_arrays_are_saved_and_loaded_without_a_second_copy(path):
    array = np.ones(2**22)
    tracemalloc.start()
    try:
        ol.save(array, path)
        saving = tracemalloc.get_traced_memory()[1]
        ol.load(path)
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert saving < 0.2 * array.nbytes
    assert loading < 1.2 * array.nbytes


@pytest.mark.parametrize(
    ("obj", "message"),
    [
        ({"a": [1, {2}]}, r"obj\['a'\]\[1\], of type set: use arrays"),
        ({"rng": ol.Generator(0)}, r"obj\['rng'\], of type Generator: save its state_dict"),
        ({"a": {(1, 2): 0}}, r"keys of obj\['a'\] must be strings or integers"),
        ([np.array([None])], r"obj\[0\] must hold real numbers"),
        ([np.complex128(1j)], r"obj\[0\], of type complex128"),
        (np.ma.array([1], mask=[True]), "mask"),
    ],
)
def test_what_cannot_be_saved_is_refused_by_its_place(tmp_path, obj, message):
    with pytest.raises(TypeError, match=message):
        ol.save(obj, tmp_path / "new" / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", ["complex64", "complex128", ">c16"])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2)])
def test_a_complex_array_comes_back_as_one_array(dtype, shape):
    count = np.prod(shape, dtype=int)
    array = (np.arange(count) * (1 - 2j) + 0.1j).astype(dtype).reshape(shape).T
    first, second = round_trip([array, array])
    assert first is second
    assert_same(first, array.astype(array.dtype.newbyteorder("=")))


def test_8_bit_floats_come_back():
    array = np.array([1.5, -2], ml_dtypes.float8_e4m3fn)
    assert_same(round_trip(array), array)
    assert round_trip(array[0]) == 1.5


@pytest.mark.parametrize(("dtype", "shape"), [("I64", [2]), ("F64", [2, 1])])
def test_only_pairs_of_float64_are_taken_for_complex_numbers(dtype, shape):
    entries = {"z": {"dtype": dtype, "shape": shape, "data_offsets": [0, 16]}}
    with pytest.raises(ValueError, match="the pairs of 'z'"):
        ol.load(io.BytesIO(forge('{"complex":"z"}', entries, bytes(16))))


def test_nesting_stops_at_64_levels():
    obj = 0
    for _ in range(64):
        obj = {"a": obj}
    assert round_trip(obj) == obj
    loop = []
    loop += [loop, loop]
    for refused in [obj], loop:
        with pytest.raises(ValueError, match="holds itself or is nested over 64 deep"):
            round_trip(refused)


def test_a_header_too_long_to_load_is_not_written(monkeypatch):
    monkeypatch.setattr(_container, "MAX_HEADER", 1000)
    with pytest.raises(ValueError, match="store long lists as arrays"):
        round_trip(list(range(1000)))


@pytest.mark.parametrize("wrong", [None, 1, {"epoch": 1}, io.StringIO()])
def test_a_path_of_another_type_is_refused(wrong):
    with pytest.raises(TypeError, match="path must be a path or a binary file"):
        ol.save("run.safetensors", wrong)
    with pytest.raises(TypeError, match="path must be a path or a binary file"):
        ol.load(wrong)


def test_no_array_waits_for_the_collector(tmp_path):
    saved = np.ones(3)
    gc.disable()
    try:
        ol.save({"w": [saved]}, tmp_path / "state")
        references = [weakref.ref(saved), weakref.ref(ol.load(tmp_path / "state")["w"][0])]
        del saved
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_an_interrupt_at_any_call_of_a_read_ends_the_load():
    program = """
import io, itertools, sys, numpy as np, oarlock as ol
file = io.BytesIO()
ol.save(np.zeros(2**23, "f"), file)
for last in range(12):
    calls = itertools.count()
    def interrupt(frame, event, _):
        if event == "c_return" and frame.f_code.co_name == "read_block" and next(calls) == last:
            raise KeyboardInterrupt
    file.seek(0)
    sys.setprofile(interrupt)
    try:
        ol.load(file)
    except KeyboardInterrupt:
        print("ended")
    sys.setprofile(None)
"""
    assert "ended" in python("-c", program, timeout=60)
