"""Importing the modules that need Numba at their first use, in a way that a fork cannot spoil.

A child has only the thread that forked. It would wait for ever on a module that another thread was
importing, or on the lock of Numba's compiler, so a fork waits until both are free.
"""

import functools
import importlib
import logging  # noqa: F401 (compiling takes its lock, so its fork hook must be the later to run)
import os
import threading
from typing import Any

_importing = threading.RLock()
_locks: list[Any] = [_importing]


@functools.cache
def backend(name: str) -> Any:
    """Return a module of the backend, by its dotted name within it."""
    with _importing:
        return importlib.import_module(f"{__package__}.{name}")


def hold_during_forks(lock: Any) -> None:
    """Make a fork wait for another lock too."""
    with _importing:
        _locks.append(lock)


def _acquire() -> None:
    for lock in _locks:
        lock.acquire()


def _release() -> None:
    for lock in reversed(_locks):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)
