"""The process's one pool of CPU threads, started by the first job that is large enough."""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from oarlock import _checks
from oarlock._runtime import cores, lazy

if TYPE_CHECKING:
    from oarlock._runtime.workers import WorkQueue

_Task = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
_lock = threading.Lock()
_threads: int | None = None
_queue: "WorkQueue | None" = None


def _forget() -> None:
    global _queue, _lock
    _queue, _lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)  # a child inherits no threads


def get_num_threads() -> int:
    """Return the number of threads that CPU kernels may use.

    By default it is the number of cores that the process may run on, or its container's CPU quota
    or ``OMP_NUM_THREADS`` if either is lower.

    Returns
    -------
    int
        The number of threads, counting the caller's.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.get_num_threads() >= 1
    True
    """
    return cores.usable() if _threads is None else _threads


def chosen_threads() -> int | None:
    """Return what `set_num_threads` was last given."""
    return _threads


def set_num_threads(count: int) -> None:
    """Set the number of threads that CPU kernels may use.

    Results do not depend on it. NumPy's BLAS has its own setting.

    Parameters
    ----------
    count : int
        The number of threads, counting the caller's.

    Examples
    --------
    >>> import oarlock as ol
    >>> before = ol.get_num_threads()
    >>> ol.set_num_threads(1)
    >>> ol.get_num_threads()
    1
    >>> ol.set_num_threads(before)
    """
    global _threads
    with _lock:
        _threads = _checks.integer("count", count, at_least=1)
        if _queue is not None:
            _queue.resize(_threads - 1)


def work_queue() -> "WorkQueue":
    """Return the work queue, having started its workers."""
    global _queue
    if _queue is None:
        workers = lazy.module("_runtime.workers")
        with _lock:
            if _queue is None:
                made = workers.WorkQueue()
                made.resize(get_num_threads() - 1)
                _queue = made
    return _queue


def for_each(count: int, work: Callable[[int], object]) -> None:
    """Call ``work(index)`` for each index below ``count``, on the pool and on this thread.

    Only what releases the GIL runs in parallel. The first exception stops the work and is raised.
    """
    if count < 2 or get_num_threads() == 1:
        for index in range(count):
            work(index)
        return
    done: list[int] = []
    errors: list[BaseException] = []

    def task(_: int, index: int) -> None:
        try:
            if not errors:
                work(index)
                done.append(index)
        except BaseException as error:
            errors.append(error)

    callback = _Task(task)
    # `ctypes.cast` would make a cycle, which keeps all that `work` holds until the collector runs.
    address = ctypes.c_int64.from_address(ctypes.addressof(callback)).value
    work_queue().run(address, 0, count)
    if errors:
        raise errors[0]
    if len(done) < count:  # ctypes swallowed a Ctrl-C that came just outside the try block
        raise KeyboardInterrupt
