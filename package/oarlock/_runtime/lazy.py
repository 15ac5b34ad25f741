"""Importing the modules that need Numba at their first use, in a way that a fork cannot spoil.

A child has only the thread that forked. It would wait for ever on a module that another thread was
importing, or on the lock of Numba's compiler, so a fork waits until both are free.
"""

import functools
import importlib
import logging  # noqa: F401 (compiling takes its lock, so its fork hook must be the later to run)
import os
import sys
import threading
from types import ModuleType

_importing = threading.RLock()
_held: "list[threading.RLock]" = []


@functools.cache
def module(name: str) -> ModuleType:
    """Return a module of Oarlock, by its dotted name within the package."""
    with _importing:
        return importlib.import_module(f"oarlock.{name}")


def _acquire() -> None:
    _importing.acquire()
    # The program may use Numba itself, before any kernel of ours has been loaded.
    compiler = getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)
    lock = getattr(compiler, "_lock", None)  # a hook cannot raise, so `compiler` checks this name
    if lock is not None:
        lock.acquire()
        _held.append(lock)


def _release() -> None:
    if _held:
        _held.pop().release()
    _importing.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)
