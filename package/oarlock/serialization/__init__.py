"""Checkpoints: nested state in one safetensors file, replaced atomically and never unpickled."""

import contextlib
import io
import os
import reprlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from oarlock import _checks
from oarlock.serialization import _container, _tree

__all__ = ["load", "save"]


def _is_file(path: Any) -> bool:
    """Tell an open binary file from a path, and refuse what is neither."""
    if isinstance(path, str | os.PathLike):
        return False
    if isinstance(path, io.TextIOBase) or not hasattr(path, "read"):
        raise TypeError(f"path must be a path or a binary file, not {reprlib.repr(path)}")
    return True


@contextlib.contextmanager
def _replacing(path: Any) -> Iterator[BinaryIO]:
    """Yield a new file that takes the place of ``path`` once all of it is on the disk."""
    target = Path(os.path.realpath(path))  # a link goes on pointing at the checkpoint
    exists = target.exists()
    if os.fspath(path).endswith(os.sep) or (exists and not target.is_file()):
        raise ValueError(f"path must name a file, not the folder or device {os.fspath(path)!r}")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name[:50]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if exists:
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def save(obj: Any, path: str | os.PathLike[str] | BinaryIO) -> None:
    """Write arrays, tensors and plain values to a checkpoint file.

    An earlier file is replaced only when the new one is complete, so a save that fails or is
    killed loses nothing.

    Parameters
    ----------
    obj : object
        Arrays, tensors, numbers, strings and None, in any nest of dicts, lists and tuples, such
        as a ``state_dict()``. Keys are strings or integers.
    path : str, path or binary file
        Where to write. Missing folders are created.

    Raises
    ------
    TypeError
        If ``obj`` holds anything else. The message says where.
    ValueError
        If ``obj`` is nested more than 64 deep, or its keys and plain values exceed 100 MB.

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
    is_file = _is_file(path)
    tree, arrays = _tree.split(obj)
    if is_file:
        buffer = io.BytesIO()  # the writer seeks, which a stream cannot
        _container.write(buffer, tree, arrays)
        buffer.seek(0)
        shutil.copyfileobj(buffer, path)  # type: ignore[arg-type]
    else:
        with _replacing(path) as file:
            _container.write(file, tree, arrays)


def load(path: str | os.PathLike[str] | BinaryIO, *, return_numpy: bool = False) -> Any:
    """Read a checkpoint that :func:`save` wrote.

    Checksums are verified, and nothing in the file is run as code.

    Parameters
    ----------
    path : str, path or binary file
        Where to read.
    return_numpy : bool, default False
        Whether tensors come back as NumPy arrays.

    Returns
    -------
    object
        What was saved, on the CPU. Oarlock's tensors come back with ``stop_gradient=True``, and
        all other arrays as NumPy arrays.

    Raises
    ------
    ValueError
        If the file is truncated, damaged, not an Oarlock checkpoint or of a newer format. The
        message says which.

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
    source: Any = path
    is_file = _is_file(path)
    try:
        with io.BytesIO(source.read()) if is_file else open(source, "rb") as file:
            return _tree.join(*_container.read(file), return_numpy)
    except _container.UnreadableError as error:
        name = "the file" if is_file else repr(os.fspath(source))
        raise ValueError(f"{name} is {error}") from None
