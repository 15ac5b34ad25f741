"""Checkpoints: nested state in one safetensors file, replaced atomically and never unpickled."""

import contextlib
import errno
import io
import os
import re
import reprlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from oarlock import _checks
from oarlock.serialization import _container, _foreign, _tree
from oarlock.serialization._replacing import replacing

if TYPE_CHECKING:
    from typing_extensions import TypeIs

__all__ = ["load", "save"]

_PIECE = 1 << 16

FilePath: TypeAlias = str | os.PathLike[str]


class Readable(Protocol):
    """A binary file that is open for reading. Not all such files derive from ``BinaryIO``."""

    def read(self) -> bytes: ...


class Writable(Protocol):
    """A binary file that is open for writing, and may say how many bytes it took."""

    def write(self, data: bytes, /) -> int | None: ...


def _is_file(path: object, method: str) -> "TypeIs[Readable | Writable]":
    """Tell an open binary file from a path, and refuse what is neither."""
    if isinstance(path, str | os.PathLike):
        return False
    if isinstance(path, io.TextIOBase) or not hasattr(path, method):
        raise TypeError(f"path must be a path or a binary file, not {reprlib.repr(path)}")
    return True


def _local(path: FilePath) -> str:
    """Return the place on this machine that a path means."""
    text = os.path.expanduser(os.fsdecode(path))
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text):  # pathlib drops a URL's second slash
        raise ValueError(
            f"path must be on this machine, not the URL {text!r}; open it with a library for that "
            "store, and pass the file"
        )
    if re.match(r"~[^/]*/", text):
        raise ValueError(f"path {text!r} starts in the home folder of a user who does not exist")
    return text


def _write_all(file: Writable, data: memoryview) -> None:
    """Write to an open file, which may take less than it is offered."""
    while data:
        piece = bytes(data[:_PIECE])
        taken = file.write(piece)
        if taken is None and not isinstance(file, io.RawIOBase):  # it keeps no count
            taken = len(piece)
        if not taken:
            raise OSError(errno.EIO, f"the file did not take the last {len(data)} bytes")
        data = data[taken:]
    if hasattr(file, "flush"):
        file.flush()


@contextlib.contextmanager
def _opened(path: FilePath | Readable) -> Iterator[list[io.BufferedIOBase]]:
    """Yield a handle for each thread that may read, with a buffer that holds many small arrays."""
    if _is_file(path, "read"):
        yield [io.BytesIO(path.read())]
        return
    with contextlib.ExitStack() as stack:
        files = [
            stack.enter_context(io.BufferedReader(io.FileIO(_local(path)), _PIECE))
            for _ in range(_container.THREADS)
        ]
        # A save may have replaced it meanwhile.
        yield [file for file in files if os.path.sameopenfile(file.fileno(), files[0].fileno())]


def save(obj: object, path: FilePath | Writable) -> None:
    """Save a checkpoint: write state dicts, tensors and plain values to a safetensors file.

    An earlier file is replaced only when the new one is complete, so a save that fails or is
    killed loses nothing.

    Parameters
    ----------
    obj : object
        What to save, such as a model's or an optimizer's ``state_dict()``: arrays, tensors,
        numbers, strings and None, in any nest of dicts, lists and tuples. Keys are strings or
        integers.
    path : str, path or binary file
        The file to write: a local path, or a file open in binary mode. ``~`` is the home folder,
        and missing folders are created.

    Raises
    ------
    TypeError
        If ``obj`` holds anything else. The message says where.
    ValueError
        If ``obj`` is nested more than 64 deep, or its keys and plain values exceed 100 MB, or
        ``path`` is a URL.

    Examples
    --------
    >>> import os, tempfile
    >>> import numpy as np
    >>> import oarlock as ol
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = os.path.join(folder, "run.safetensors")
    ...     ol.save({"epoch": 3, "w": np.array([0.5, 2.0])}, path)
    ...     ol.load(path)
    {'epoch': 3, 'w': array([0.5, 2. ])}
    """
    if _is_file(path, "write"):
        buffer = io.BytesIO()  # the writer seeks, which a stream cannot
        _container.write(buffer, *_tree.split(obj))
        _write_all(path, buffer.getbuffer())
    else:
        tree, arrays = _tree.split(obj)
        with replacing(_local(path)) as file:
            _container.write(file, tree, arrays)


def load(path: FilePath | Readable, *, return_numpy: bool = False) -> Any:
    """Load a checkpoint that :func:`save` wrote, or any other safetensors file.

    A checkpoint's checksums are verified, and nothing in a file is run as code.

    Parameters
    ----------
    path : str, path or binary file
        The file to read: a local path, or a file open in binary mode.
    return_numpy : bool, default False
        True returns saved tensors as NumPy arrays; False returns them as tensors.

    Returns
    -------
    object
        What was saved, on the CPU. Oarlock's tensors come back with ``stop_gradient=True``, and
        all other arrays as NumPy arrays. Another program's file gives a dict of its arrays.

    Raises
    ------
    FileNotFoundError
        If there is no file at ``path``.
    ValueError
        If the file is truncated, damaged, not a safetensors file or of a newer format, or ``path``
        is a URL. The message says which.

    Examples
    --------
    >>> import io
    >>> import oarlock as ol
    >>> file = io.BytesIO()
    >>> ol.save([ol.Tensor([1.0, 2.0]), "best"], file)
    >>> ol.load(io.BytesIO(file.getvalue()), return_numpy=True)
    [array([1., 2.], dtype=float32), 'best']
    >>> ol.load(io.BytesIO(file.getvalue()[:-3]))
    Traceback (most recent call last):
    ValueError: the file is truncated: its last 3 bytes are missing
    """
    return_numpy = _checks.flag("return_numpy", return_numpy)
    try:
        with _opened(path) as handles:
            if _foreign.is_foreign(handles[0]):
                return _foreign.read(handles[0])
            return _tree.join(*_container.read(handles), return_numpy)
    except _container.UnreadableError as error:
        name = "the file" if _is_file(path, "read") else repr(os.fspath(path))
        raise ValueError(f"{name} is {error}") from None
