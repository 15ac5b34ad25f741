"""Host tensors become arrays in the same way on every NumPy."""

import ctypes
import struct
import weakref

import numpy as np
import pytest

import oarlock as ol
from oarlock._runtime import devices

new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


class Versioned:
    """A vector as DLPack 1 exports it, packed by hand from dlpack.h."""

    NAME = b"dltensor_versioned"

    def __init__(self, array, code=2, flags=0, major=1, skip=0):
        self.array = array
        self.shape = np.array([array.size - skip], np.int64)
        header = struct.pack("=IIQQQ", major, 0, 0, 0, flags)
        start = struct.pack("=QiiiBBH", array.ctypes.data, 1, 0, 1, code, 8 * array.itemsize, 1)
        end = struct.pack("=QQQ", self.shape.ctypes.data, 0, skip * array.itemsize)
        self.packed = ctypes.create_string_buffer(header + start + end)

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, max_version):
        return new_capsule(ctypes.addressof(self.packed), self.NAME, None)


class Unversioned:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self):
        return self.array.__dlpack__()


@pytest.mark.parametrize(("dtype", "code"), [(ol.float32, 2), (ol.bfloat16, 4)])
def test_a_writable_tensor_is_shared_from_its_offset(dtype, code):
    memory = np.zeros(3, dtype)
    array = devices.adopt(Versioned(memory, code, skip=1))
    array[:] = 2
    assert (array.dtype, memory.tolist()) == (dtype, [0, 2, 2])


def test_a_tensor_is_read_only_if_it_says_so_or_cannot_say():
    assert not devices.adopt(Versioned(np.zeros(1), flags=1)).flags.writeable
    assert not devices.adopt(Unversioned(np.zeros(1))).flags.writeable


@pytest.mark.parametrize("dtype", [*"?bBhHiIlLefdFD"])
@pytest.mark.parametrize("index", [..., np.s_[::-1, 1::2], np.s_[:0], np.s_[1, 2, ...]])
def test_every_dtype_and_layout_is_kept(dtype, index):
    source = np.arange(12).reshape(3, 4).astype(dtype)[index]
    np.testing.assert_array_equal(devices.adopt(Unversioned(source)), source, strict=True)


def test_the_memory_lives_exactly_as_long_as_the_array():
    source = np.ones(3)
    alive = weakref.ref(source)
    view = devices.adopt(Unversioned(source))[1:]
    del source
    assert alive() is not None
    del view
    assert alive() is None


def test_an_unknown_type_or_major_version_is_refused():
    with pytest.raises(TypeError, match="type 10 with 8 bits is not supported"):
        devices.adopt(Versioned(np.zeros(1, np.uint8), code=10))
    with pytest.raises(RuntimeError, match="exported as DLPack 1"):
        devices.adopt(Versioned(np.zeros(1), major=2))
