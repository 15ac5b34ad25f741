"""Compiled code on disk, named by a digest of everything that went into it.

Numba's own cache misses an edit in another file and fails when no folder is writable. Here an
entry can be absent but never stale, and trouble with the disk costs only a compilation.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import tempfile
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize
from numba.core.runtime import rtsys

from oarlock._runtime.fingerprint import COMPILED_PACKAGES, Fingerprint

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _sources() -> str | None:
    """Return a digest of the compiled packages' source files, or None if it runs without them."""
    root = Path(__file__).parents[1]
    paths = sorted(path for name in COMPILED_PACKAGES for path in (root / name).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest() if paths else None


_SOURCES = _sources()


def folder() -> Path:
    """Return the folder that holds the cache."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("OARLOCK_CACHE_DIR") or Path(home, "oarlock"))


@functools.cache
def _toolchain() -> str:
    options = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    options = [item for item in options if item[0] != "NUMBA_ENABLE_CUDASIM"]
    return repr((sys.version, numba.__version__, llvmlite.__version__, np.__version__, options))


class Entry:
    """The file for one function's code on one target. An incomplete fingerprint has none."""

    def __init__(self, identity: Fingerprint, target: Any) -> None:
        key = (_SOURCES, _toolchain(), identity.digest, target)
        self._path = folder() / hashlib.sha256(repr(key).encode()).hexdigest()
        self._storable = identity.complete and _SOURCES is not None

    def read(self) -> bytes | None:
        """Return what was written, if it is there and whole."""
        try:
            data = self._path.read_bytes()
        except OSError:
            return None
        checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        return payload if hashlib.sha256(payload).digest() == checksum else None

    def write(self, payload: bytes) -> None:
        """Store code, where that is possible and safe."""
        with contextlib.suppress(OSError):
            # After an upgrade, a module that was imported late is not the one in the key.
            if not self._storable or _sources() != _SOURCES:
                return
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._path.parent, delete=False) as file:
                file.write(hashlib.sha256(payload).digest() + payload)
            os.replace(file.name, self._path)


class DiskCache(caching.NullCache):  # type: ignore[misc]
    """Numba's view of the entries of one function for the CPU, compiled with some options."""

    def __init__(self, identity: Fingerprint, options: Any = None) -> None:
        self._identity = identity
        self._options = options

    def _entry(self, signature: Any, context: Any) -> Entry:
        return Entry(self._identity, (context.codegen().magic_tuple(), self._options, signature))

    def load_overload(self, signature: Any, context: Any) -> Any:
        payload = self._entry(signature, context).read()
        if payload is None:
            return None
        rtsys.initialize(context)  # all that loading needs; a full refresh takes half a second
        return compiler.CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # those are addresses in this process
            self._entry(signature, result.target_context).write(serialize.dumps(result._reduce()))
