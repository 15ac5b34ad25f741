"""Compiled code on disk, named by a digest of everything that went into it.

Numba's own cache misses an edit in another file and fails when no folder is writable. Here an
entry can be absent but never stale, and trouble with the disk costs only a compilation. So any
process may delete any entry at any time, and keeping to the size limit needs no lock.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import re
import sys
import tempfile
import time
from pathlib import Path

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize
from numba.core.base import BaseContext
from numba.core.runtime import rtsys

from oarlock._runtime.assumptions import require_names
from oarlock._runtime.fingerprint import COMPILED_PACKAGES, Fingerprint

require_names(
    "Numba",
    "numba.core.codegen:JITCPUCodegen.magic_tuple",
    "numba.core.compiler:CompileResult._rebuild",
    "numba.core.compiler:CompileResult._reduce",
    "numba.core.runtime:rtsys.initialize",
    "numba.core.serialize:dumps",
)

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_DEFAULT_MEGABYTES = 256
#: An entry or its temporary file. Nothing else is deleted, since the folder may be anyone's.
_OUR_FILE = re.compile(r"[0-9a-f]{64}\.oarlock(?P<temporary>\.\w+)?")
#: An entry's time of modification is that of its last use, to within this many seconds.
_USE_PRECISION = 3600
#: A temporary file of this many seconds' age has lost its writer.
_ABANDONED_AFTER = 3600
#: A full cache is cut to this share of its limit, so that the next writes need not list it again.
_TRIMMED_SHARE = 0.9
#: The bytes that this process may write before it lists a folder again, by folder and limit.
_room: dict[tuple[Path, int], int] = {}


def _sources() -> str | None:
    """Return a digest of the compiled packages' source files, or None if it runs without them."""
    root = Path(__file__).parents[1]
    paths = sorted(path for name in COMPILED_PACKAGES for path in (root / name).rglob("*.py"))
    paths += root.glob("_dtypes.py")  # kernels read its constants
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest() if paths else None


_SOURCES = _sources()


def folder() -> Path:
    """Return the folder that holds the cache."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("OARLOCK_CACHE_DIR") or Path(home, "oarlock"))


def _limit() -> int:
    """Return the most bytes that the cache may hold."""
    text = os.environ.get("OARLOCK_CACHE_MAX_MB") or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise ValueError(f"OARLOCK_CACHE_MAX_MB must be a whole number of megabytes, not {text!r}")
    return int(text) * 10**6


def _trim(home: Path, limit: int) -> int:
    """Delete abandoned files and, if over the limit, the least recently used; return the size."""
    entries: list[tuple[float, int, str]] = []
    for name in os.listdir(home):
        if match := _OUR_FILE.fullmatch(name):
            with contextlib.suppress(OSError):  # another process may have deleted it
                status = (home / name).stat()
                if not match["temporary"]:
                    entries.append((status.st_mtime, status.st_size, name))
                elif time.time() - status.st_mtime > _ABANDONED_AFTER:
                    (home / name).unlink()
    total = sum(size for _, size, _ in entries)
    target = limit if total <= limit else _TRIMMED_SHARE * limit
    for _, size, name in sorted(entries):
        if total <= target:
            break
        with contextlib.suppress(OSError):
            (home / name).unlink(missing_ok=True)
            total -= size
    return total


def _make_room(home: Path, limit: int, written: int) -> None:
    """Keep to the limit after a write. Most writes only count, since listing a folder is slow."""
    room = _room.get((home, limit), 0) - written
    _room[home, limit] = room if room >= 0 else limit - _trim(home, limit)


def _replace(path: Path, data: bytes) -> None:
    """Write a file that other processes see whole or not at all."""
    descriptor, temporary = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


@functools.cache
def _toolchain() -> str:
    options = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    options = [item for item in options if item[0] != "NUMBA_ENABLE_CUDASIM"]
    return repr((sys.version, numba.__version__, llvmlite.__version__, np.__version__, options))


class CacheEntry:
    """The file for one function's code on one target. An incomplete fingerprint has none."""

    def __init__(self, identity: Fingerprint, target: object) -> None:
        key = (_SOURCES, _toolchain(), identity.digest, target)
        self._path = folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.oarlock"
        self._limit = _limit()
        self._storable = identity.complete and _SOURCES is not None

    def read(self) -> bytes | None:
        """Return what was written, if it is there and whole."""
        try:
            data = self._path.read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):  # the folder may be read-only
            if time.time() - self._path.stat().st_mtime > _USE_PRECISION:
                os.utime(self._path)
        checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        return payload if hashlib.sha256(payload).digest() == checksum else None

    def write(self, payload: bytes) -> None:
        """Store code, where that is possible and safe."""
        with contextlib.suppress(OSError):
            # After an upgrade, a module that was imported late is not the one in the key.
            if not self._storable or _sources() != _SOURCES:
                return
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            data = hashlib.sha256(payload).digest() + payload
            if len(data) <= self._limit:  # or else it would push out all others, and then itself
                _replace(self._path, data)
            _make_room(self._path.parent, self._limit, len(data))


class DiskCache(caching.NullCache):  # type: ignore[misc]
    """Numba's view of the entries of one function for the CPU, compiled with some options."""

    def __init__(self, identity: Fingerprint, options: object = None) -> None:
        self._identity = identity
        self._options = options

    def _entry(self, signature: object, context: BaseContext) -> CacheEntry:
        return CacheEntry(
            self._identity, (context.codegen().magic_tuple(), self._options, signature)
        )

    def load_overload(
        self, signature: object, context: BaseContext
    ) -> compiler.CompileResult | None:
        payload = self._entry(signature, context).read()
        if payload is None:
            return None
        rtsys.initialize(context)  # all that loading needs; a full refresh takes half a second
        return compiler.CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: object, result: compiler.CompileResult) -> None:
        if not result.library.has_dynamic_globals:  # those are addresses in this process
            self._entry(signature, result.target_context).write(serialize.dumps(result._reduce()))
