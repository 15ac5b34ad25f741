"""The bytes of a checkpoint: a safetensors file with a version and checksums in its metadata.

Arrays are read straight into their final memory, and blocks are summed while others are on their
way to or from the disk. The safetensors library offers neither.
"""

import collections
import contextlib
import io
import itertools
import json
import math
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple, TypeAlias, TypedDict

import ml_dtypes
import numpy as np

from oarlock._dtypes import Array, DType, bfloat16
from oarlock._runtime import pool

VERSION = 1
MAX_HEADER = 100_000_000  # bytes; other readers of safetensors stop there too
METADATA = "__metadata__"

_BLOCK = 1 << 20
THREADS = 3
_DIGITS = 8  # of one checksum
MAGIC = b'{"__metadata__":{"oarlock.version":"'
_OPENING = MAGIC + b'%d","oarlock.crc32":"' % VERSION
DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    "BF16": bfloat16,
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    "C64": np.dtype(np.complex64),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
_compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
CODES = {dtype: code for code, dtype in DTYPES.items()}
_OTHER_FORMATS = {
    rb"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write",
    rb"\x93NUMPY": "an array from numpy.save",
    rb"\x80[\x02-\x05]": "a pickle, as paddle.save writes, which could run code when loaded",
    rb"version https://git-lfs": "a Git LFS pointer, which 'git lfs pull' replaces",
}


#: Bytes, or a C-ordered array. The stubs of Python 3.11 do not know that an array is a buffer.
_Bytes: TypeAlias = Any


class ArrayHeader(TypedDict):
    """What the header says of one array."""

    dtype: str
    shape: list[int]
    data_offsets: list[int]


class _Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    nbytes: int


class UnreadableError(Exception):
    """What is wrong with a file, worded to follow "the file is"."""


@contextlib.contextmanager
def parsing() -> Iterator[None]:
    """Report JSON of the wrong form as damage, whichever operation trips over it."""
    try:
        yield
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise UnreadableError(f"damaged: its header is malformed ({error!s:.100})") from None


def _blocks(arrays: Iterable[Array]) -> list[list[_Bytes]]:
    """Cut the bytes of C-ordered arrays, end to end, into blocks; each is a list of arrays."""
    blocks: list[list[_Bytes]] = []
    room = 0
    for array in arrays:
        size = array.nbytes
        if 0 < size <= room:
            blocks[-1].append(array)
            room -= size
            continue
        rest = array.reshape(-1).view(np.uint8)
        while rest.size:
            if not room:
                blocks.append([])
                room = _BLOCK
            piece, rest = rest[:room], rest[room:]
            blocks[-1].append(piece)
            room -= piece.size
    return blocks


def _for_each(count: int, work: Callable[[int], None]) -> None:
    """Work through the blocks. The kernels' pool would load Numba, and be held up by the disk."""
    indices = iter(range(count))
    errors: list[BaseException] = []

    def take_turns() -> None:
        try:
            for index in indices:
                if not errors:
                    work(index)
        except BaseException as error:
            errors.append(error)

    # An executor would refuse work once the main thread has ended. New threads may be refused too.
    helpers = []
    with contextlib.suppress(RuntimeError):
        for _ in range(min(pool.get_num_threads(), THREADS) - 1 if count >= 4 else 0):
            helper = threading.Thread(target=take_turns)
            helper.start()
            helpers.append(helper)
    take_turns()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]


def _checksum(pieces: Iterable[_Bytes]) -> bytes:
    from zlib_ng.zlib_ng import crc32  # zlib's own takes longer than reading the bytes does

    crc = 0
    for piece in pieces:
        crc = crc32(piece, crc)
    return b"%08x" % crc


def write(file: BinaryIO, tree: str, arrays: dict[str, Array]) -> None:
    """Write C-ordered host arrays, and the text that ties them together, to an empty file."""
    # With the widest first, every array is aligned for readers that map the file.
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))
    entries = {}
    start = 0
    for name, array in arrays.items():
        span = start, start + array.nbytes
        entries[name] = {"dtype": CODES[array.dtype], "shape": array.shape, "data_offsets": span}
        start += array.nbytes
    table = "," + _compact(entries)[1:] if entries else "}"
    rest = f'","oarlock.tree":{json.dumps(tree)}}}{table}'.encode()
    blocks = _blocks(arrays.values())
    length = len(_OPENING) + _DIGITS * (1 + len(blocks)) + len(rest)
    rest += b" " * (-length % 8)
    length += -length % 8
    if length > MAX_HEADER:
        raise ValueError(
            f"the keys and plain values of obj take {length} bytes, above the limit of "
            f"{MAX_HEADER}: store long lists as arrays"
        )
    checksums = [b""] * len(blocks)
    lock = threading.Lock()

    def write_block(index: int) -> None:
        # A copy, so that the checksum holds even if another thread is changing the arrays.
        block = b"".join(blocks[index])
        checksums[index] = _checksum([block])
        with lock:
            file.seek(8 + length + index * _BLOCK)
            file.write(block)

    _for_each(len(blocks), write_block)
    file.seek(0)
    file.writelines([length.to_bytes(8, "little"), _OPENING, _checksum([rest]), *checksums, rest])


def _check_opening(start: bytes) -> None:
    """Refuse a file that is not ours, or not of this version, by its first bytes."""
    # No header reaches 4 GB, so the upper half of its length is zero.
    if not (bytes(4) + MAGIC).startswith(start[4 : 8 + len(MAGIC)]):
        kinds = [kind for sign, kind in _OTHER_FORMATS.items() if re.match(sign, start, re.DOTALL)]
        raise UnreadableError(": it looks like ".join(["not an Oarlock checkpoint", *kinds[:1]]))
    version = re.match(rb'(\d+)"', start[8 + len(MAGIC) :])
    if version and int(version[1]) > VERSION:
        raise UnreadableError(
            f"in a newer format: it has version {int(version[1])} and this Oarlock reads up to "
            f"{VERSION}, so upgrade Oarlock"
        )
    if len(start) < 8 + len(_OPENING):
        raise UnreadableError(f"truncated: it has only {len(start)} bytes")
    if not start.startswith(_OPENING, 8):
        raise UnreadableError("damaged: its version is unreadable")


def _form(name: str, code: str, lengths: list[int]) -> _Form:
    if len(lengths) > 64 or any(type(each) is not int or not 0 <= each < 2**63 for each in lengths):
        raise ValueError(f"the shape of {name!r}")
    dtype = DTYPES[code]
    return _Form(tuple(lengths), dtype, math.prod(lengths) * dtype.itemsize)


def allocate(entries: dict[str, ArrayHeader], size: int) -> dict[str, Array]:
    """Return an empty array for each entry, having checked that end to end they fill ``size``."""
    known: dict[tuple[object, ...], _Form] = {}  # a model has few shapes
    forms = []
    end = 0
    for name, entry in entries.items():
        key = entry["dtype"], *entry["shape"]
        form = known.get(key) or known.setdefault(key, _form(name, entry["dtype"], entry["shape"]))
        start = end
        end += form.nbytes
        if entry["data_offsets"] != [start, end]:
            raise ValueError(f"the offsets of {name!r}")
        forms.append(form)
    if end > size:
        raise UnreadableError(f"truncated: its last {end - size} bytes are missing")
    if end < size:
        raise UnreadableError(f"damaged: {size - end} bytes follow its last array")
    return dict(zip(entries, [np.empty(shape, dtype) for shape, dtype, _ in forms], strict=True))


def read_header(file: io.BufferedIOBase) -> tuple[bytes, int]:
    """Return the header and the number of bytes after it, which is where the file then stands."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    if length > MAX_HEADER:
        raise UnreadableError(f"damaged: its header claims {length} bytes")
    if 8 + length > size:
        raise UnreadableError(f"truncated: it ends inside its header, after {size} bytes")
    return file.read(length), size - 8 - length


def read(handles: Sequence[io.BufferedIOBase]) -> tuple[str, dict[str, Array]]:
    """Return what :func:`write` was given, from some handles on one file that threads share.

    Nothing is allocated on the header's word alone.
    """
    file = handles[0]
    file.seek(0)
    _check_opening(file.read(8 + len(_OPENING)))
    header, size = read_header(file)
    length = len(header)
    with parsing():
        checksums = header[len(_OPENING) : header.index(b'"', len(_OPENING))]
        if checksums[:_DIGITS] != _checksum([header[len(_OPENING) + len(checksums) :]]):
            raise UnreadableError("damaged: its header does not match its checksum")
        entries = json.loads(header)
        tree = entries.pop(METADATA)["oarlock.tree"]
        arrays = allocate(entries, size)
    blocks = _blocks(arrays.values())
    turns = itertools.cycle([(handle, threading.Lock()) for handle in handles])
    by_thread: dict[int, tuple[io.BufferedIOBase, threading.Lock]]
    by_thread = collections.defaultdict(turns.__next__)

    def read_block(index: int) -> None:
        offset = 8 + length + index * _BLOCK
        pieces = blocks[index]
        handle, lock = by_thread[threading.get_ident()]
        with lock:
            handle.seek(offset)
            for piece in pieces:
                handle.readinto(piece)
        if _checksum(pieces) != checksums[_DIGITS * (index + 1) : _DIGITS * (index + 2)]:
            raise UnreadableError(f"damaged: the data from byte {offset} fails its checksum")

    _for_each(len(blocks), read_block)
    return tree, arrays
