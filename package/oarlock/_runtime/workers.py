"""Threads that run a task for each of many indices without ever taking the GIL.

They share a work queue of int64 words. Whoever calls `run` submits a task there, works on it too
and returns once every claimed index is done. So a worker that is slow to wake delays nobody, and
none is writing while the caller is in Python, where Ctrl-C can strike.

Each worker has a record with its own range of the indices, so that it meets the same memory at
every step and finds it in its own cache. Having finished that range, it steals from the others.
The caller is worker 0.
"""

import ctypes
import functools
from typing import NamedTuple

import numpy as np
from numba import types

from oarlock._runtime.compiler import Native, native, scalar
from oarlock._runtime.memory import atomic_add, atomic_load, atomic_swap, call, load, stack, store

MAX_WORKERS = 1023
# The words of a queue. The counters that threads fight over have a cache line each.
RUN, _WORKERS, _TASK, _ARGUMENT, _ACTIVE, _PAUSE_LOCK, _BUSY = range(7)
_UNFINISHED, _RECORDS = 16, 32
# The words of a worker's record.
_QUEUE, _NUMBER, _LOCK, _ASLEEP, _UNCLAIMED, _ORIGIN, _SIGN = range(7)
_RECORD_WORDS = 16
_FORK, _JOIN, _TEAM_SIZE = 1, 2, 3  # the words of a team, after RUN
_MAX_TEAM_SIZE = 64
_TEAM_BYTES = 8 * (_RECORDS + _MAX_TEAM_SIZE * _RECORD_WORDS)
_SPINS = 200_000  # some 50 microseconds, which bridges the passes of one step

# CPython's locks and threads are portable, and need no interpreter state.
_acquire = types.ExternalFunction(
    "PyThread_acquire_lock_timed", types.int32(types.int64, types.int64, types.int32)
)
_release = types.ExternalFunction("PyThread_release_lock", types.void(types.int64))
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_int64)(("PyThread_allocate_lock", ctypes.pythonapi))
_new_thread = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_int64, ctypes.c_int64)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)
_new_memory = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_size_t, ctypes.c_size_t)(
    ("PyMem_RawCalloc", ctypes.pythonapi)
)


@scalar
def _submit(queue: int, task: int, argument: int, count: int, threads: int) -> None:
    """Split the indices among the workers. With a negative count, each runs its range backwards."""
    total = abs(count)
    active = min(threads, total)
    store(queue, _TASK, task)
    store(queue, _ARGUMENT, argument)
    store(queue, _ACTIVE, active)
    store(queue, _UNFINISHED, total)
    for number in range(active):
        worker = queue + 8 * (_RECORDS + number * _RECORD_WORDS)
        first, end = total * number // active, total * (number + 1) // active
        store(worker, _ORIGIN, end if count > 0 else first - 1)
        store(worker, _SIGN, -1 if count > 0 else 1)
        atomic_swap(worker, _UNCLAIMED, end - first)


@scalar
def _drain(queue: int, own: int) -> None:
    """Run the indices of worker ``own``, and then those that the others have not claimed."""
    done = 0
    active = atomic_load(queue, _ACTIVE)
    for offset in range(active):
        worker = queue + 8 * (_RECORDS + (own + offset) % active * _RECORD_WORDS)
        while atomic_load(worker, _UNCLAIMED) > 0:
            left = atomic_add(worker, _UNCLAIMED, -1)
            if left > 0:
                # The task is read after the claim, which keeps the caller from submitting another.
                index = load(worker, _ORIGIN, np.int64) + load(worker, _SIGN, np.int64) * left
                call(load(queue, _TASK, np.int64), (load(queue, _ARGUMENT, np.int64), index))
                done += 1
    atomic_add(queue, _UNFINISHED, -done)


def _serve(worker: int) -> None:
    queue, lock = load(worker, _QUEUE, np.int64), load(worker, _LOCK, np.int64)
    _acquire(lock, 0, 0)  # from now on, to acquire it is to sleep
    idle = 0
    while True:
        idle += 1
        if atomic_load(worker, _UNCLAIMED) > 0:
            _drain(queue, load(worker, _NUMBER, np.int64))
            idle = 0
        elif idle > _SPINS:
            atomic_swap(worker, _ASLEEP, 1)
            # A task submitted just now found this worker awake, so nobody will release the lock.
            if atomic_load(worker, _UNCLAIMED) <= 0 or not atomic_swap(worker, _ASLEEP, 0):
                _acquire(lock, -1, 0)
            idle = 0


def _run(queue: int, task: int, argument: int, count: int) -> None:
    if atomic_swap(queue, _BUSY, 1):  # another thread has the workers
        for index in range(abs(count)):
            call(task, (argument, index))
        return
    _submit(queue, task, argument, count, load(queue, _WORKERS, np.int64) + 1)
    for number in range(1, load(queue, _ACTIVE, np.int64)):
        worker = _RECORDS + number * _RECORD_WORDS
        if atomic_swap(queue, worker + _ASLEEP, 0):
            _release(load(queue, worker + _LOCK, np.int64))
    _drain(queue, 0)
    idle = 0
    while atomic_load(queue, _UNFINISHED):
        idle += 1
        if idle > _SPINS:  # a worker has lost its core, so offer it this one
            _acquire(load(queue, _PAUSE_LOCK, np.int64), 20, 0)
    atomic_swap(queue, _BUSY, 0)


def _join_team(queue: int) -> None:
    _drain(queue, atomic_add(queue, _WORKERS, 1))


def _run_on_team(team: int, task: int, argument: int, count: int) -> None:
    queue = stack(_TEAM_BYTES)
    store(queue, _WORKERS, 0)
    _submit(queue, task, argument, count, load(team, _TEAM_SIZE, np.int64))
    call(load(team, _FORK, np.int64), (load(team, _JOIN, np.int64), queue, 0, 0))


class OpenMPQueue:
    """Stands in for a work queue, and has the threads of an OpenMP runtime do the work."""

    def __init__(self, gomp_parallel: int, threads: int) -> None:
        self._code = run, join = native(_run_on_team), native(_join_team)
        words = run.address, gomp_parallel, join.address, min(threads, _MAX_TEAM_SIZE)
        self._words = (ctypes.c_int64 * len(words))(*words)
        self.address = ctypes.addressof(self._words)


class _Code(NamedTuple):
    serve: Native
    run: Native


@functools.cache
def _compiled() -> _Code:
    return _Code(native(_serve), native(_run))


class WorkQueue:
    """A work queue and its workers. It is never freed, because they outlive the interpreter."""

    def __init__(self) -> None:
        size = _RECORDS + (1 + MAX_WORKERS) * _RECORD_WORDS
        self.address: int = _new_memory(size, 8)
        self._words = (ctypes.c_int64 * size).from_address(self.address)
        self._words[RUN] = _compiled().run.address
        self._words[_PAUSE_LOCK] = _new_lock()
        self._started = 0

    def resize(self, workers: int) -> None:
        """Use this many workers from now on, or as many as the system will start."""
        while self._started < min(workers, MAX_WORKERS):
            number = self._started + 1  # the caller is worker 0
            worker = _RECORDS + number * _RECORD_WORDS
            self._words[worker + _NUMBER] = number
            self._words[worker + _QUEUE] = self.address
            self._words[worker + _LOCK] = _new_lock()
            if _new_thread(_compiled().serve.address, self.address + 8 * worker) == -1:
                break
            self._started += 1
        self._words[_WORKERS] = min(workers, self._started)

    def run(self, task: int, argument: int, count: int) -> None:
        """Call the C function ``task(argument, index)`` for each index below ``count``."""
        _compiled().run.ctypes(self.address, task, argument, count)
