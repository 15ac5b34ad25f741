"""Replacing a file so that no crash leaves less than the old one or the new one, whole."""

import contextlib
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_SECONDS_BETWEEN_SYNCS = 0.004


@contextlib.contextmanager
def _syncing(descriptor: int) -> Iterator[None]:
    """Keep the disk busy while a file is being written, so that little is left for the end."""
    ended = threading.Event()
    errors: list[OSError] = []

    def sync() -> None:
        try:
            while not ended.wait(_SECONDS_BETWEEN_SYNCS):
                os.fsync(descriptor)
        except OSError as error:  # which the system reports only once
            errors.append(error)

    thread = threading.Thread(target=sync, daemon=True)
    try:
        with contextlib.suppress(RuntimeError):  # Python starts no thread while it exits
            thread.start()
        yield
    finally:
        ended.set()
        if thread.is_alive():
            thread.join()
    if errors:
        raise errors[0]


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Yield a new file that takes the place of ``path`` once all of it is on the disk."""
    target = Path(os.path.realpath(path))  # a link goes on pointing at the checkpoint
    exists = target.exists()
    if path.endswith(os.sep) or (exists and not target.is_file()):
        raise ValueError(f"path must name a file, not the folder or device {path!r}")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name[:50]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if exists:
                shutil.copymode(target, temporary)
            with _syncing(file.fileno()):
                yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
