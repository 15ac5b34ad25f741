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

_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Read at import, so that it describes the code that this process runs even if the files change.
_SOURCES = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
).hexdigest()


def folder() -> Path:
    """Return the folder that holds the cache."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("OARLOCK_CACHE_DIR") or Path(home, "oarlock"))


@functools.cache
def _toolchain() -> str:
    options = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    options = [item for item in options if item[0] != "NUMBA_ENABLE_CUDASIM"]
    return repr((sys.version, numba.__version__, llvmlite.__version__, np.__version__, options))


class DiskCache(caching.NullCache):  # type: ignore[misc]
    """The cache of one function, whose ``identity`` covers all that it uses outside the backend."""

    def __init__(self, identity: str) -> None:
        self.identity = identity

    def _path(self, signature: Any, context: Any) -> Path:
        key = (_SOURCES, _toolchain(), context.codegen().magic_tuple(), self.identity, signature)
        return folder() / hashlib.sha256(repr(key).encode()).hexdigest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            data = self._path(signature, context).read_bytes()
        except OSError:
            return None
        checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        if hashlib.sha256(payload).digest() != checksum:
            return None
        rtsys.initialize(context)  # all that loading needs; a full refresh takes half a second
        return compiler.CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # it holds addresses of this process
            return
        payload = serialize.dumps(result._reduce())
        path = self._path(signature, result.target_context)
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(hashlib.sha256(payload).digest() + payload)
            os.replace(file.name, path)
