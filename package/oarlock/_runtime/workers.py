"""Threads that share out numbered tasks without ever taking the GIL.

They meet at a board of int64 words. Whoever calls `run` posts a task there, works on it too and
returns once every claimed number is done. So a worker that is slow to wake delays nobody, and
none is writing while the caller is in Python, where Ctrl-C can strike.

Each thread has a seat with its own range of the numbers, so that it meets the same memory at every
step and finds it in its own cache. Having finished that range, it helps with the others.
"""

import ctypes
import functools
from typing import Any

import numpy as np
from numba import types

from oarlock._runtime.compiler import native, scalar
from oarlock._runtime.memory import atomic_add, atomic_load, atomic_swap, call, load, stack, store

MAX_WORKERS = 1023
# The counters that threads fight over have a cache line each.
RUN, _WORKERS, _TASK, _ARGUMENT, _SEATED, _NAP, _OWNED = range(7)
_UNFINISHED, _SEATS = 16, 32
_BOARD, _NUMBER, _LOCK, _ASLEEP, _UNCLAIMED, _ORIGIN, _SIGN = range(7)
_SEAT_WORDS = 16
_FORK, _JOIN, _TEAM_SIZE = 1, 2, 3  # the words of a team, after RUN
_TEAM_SEATS = 64
_TEAM_BYTES = 8 * (_SEATS + _TEAM_SEATS * _SEAT_WORDS)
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
def _post(board: int, task: int, argument: int, count: int, threads: int) -> None:
    """Deal out the numbers. A negative count asks each thread to take its own from the top."""
    total = abs(count)
    seated = min(threads, total)
    store(board, _TASK, task)
    store(board, _ARGUMENT, argument)
    store(board, _SEATED, seated)
    store(board, _UNFINISHED, total)
    for number in range(seated):
        seat = board + 8 * (_SEATS + number * _SEAT_WORDS)
        first, end = total * number // seated, total * (number + 1) // seated
        store(seat, _ORIGIN, end if count > 0 else first - 1)
        store(seat, _SIGN, -1 if count > 0 else 1)
        atomic_swap(seat, _UNCLAIMED, end - first)


@scalar
def _drain(board: int, own: int) -> None:
    done, seated = 0, atomic_load(board, _SEATED)
    for turn in range(seated):
        seat = board + 8 * (_SEATS + (own + turn) % seated * _SEAT_WORDS)
        while atomic_load(seat, _UNCLAIMED) > 0:
            left = atomic_add(seat, _UNCLAIMED, -1)
            if left > 0:
                # The task is read after the claim, which keeps the caller from posting another.
                index = load(seat, _ORIGIN, np.int64) + load(seat, _SIGN, np.int64) * left
                call(load(board, _TASK, np.int64), (load(board, _ARGUMENT, np.int64), index))
                done += 1
    atomic_add(board, _UNFINISHED, -done)


def _serve(seat: int) -> None:
    board, lock = load(seat, _BOARD, np.int64), load(seat, _LOCK, np.int64)
    _acquire(lock, 0, 0)  # from now on, to acquire it is to sleep
    idle = 0
    while True:
        idle += 1
        if atomic_load(seat, _UNCLAIMED) > 0:
            _drain(board, load(seat, _NUMBER, np.int64))
            idle = 0
        elif idle > _SPINS:
            atomic_swap(seat, _ASLEEP, 1)
            # A task posted just now found this worker awake, so nobody will release the lock.
            if atomic_load(seat, _UNCLAIMED) <= 0 or not atomic_swap(seat, _ASLEEP, 0):
                _acquire(lock, -1, 0)
            idle = 0


def _run(board: int, task: int, argument: int, count: int) -> None:
    if atomic_swap(board, _OWNED, 1):  # another thread has the workers
        for index in range(abs(count)):
            call(task, (argument, index))
        return
    _post(board, task, argument, count, load(board, _WORKERS, np.int64) + 1)
    for number in range(1, load(board, _SEATED, np.int64)):
        seat = _SEATS + number * _SEAT_WORDS
        if atomic_swap(board, seat + _ASLEEP, 0):
            _release(load(board, seat + _LOCK, np.int64))
    _drain(board, 0)
    idle = 0
    while atomic_load(board, _UNFINISHED):
        idle += 1
        if idle > _SPINS:  # a worker has lost its core, so offer it this one
            _acquire(load(board, _NAP, np.int64), 20, 0)
    atomic_swap(board, _OWNED, 0)


def _join_team(board: int) -> None:
    _drain(board, atomic_add(board, _WORKERS, 1))


def _run_on_team(team: int, task: int, argument: int, count: int) -> None:
    board = stack(_TEAM_BYTES)
    store(board, _WORKERS, 0)
    _post(board, task, argument, count, load(team, _TEAM_SIZE, np.int64))
    call(load(team, _FORK, np.int64), (load(team, _JOIN, np.int64), board, 0, 0))


class Team:
    """Stands in for a board, and has the threads of an OpenMP runtime do the work."""

    def __init__(self, gomp_parallel: int, threads: int) -> None:
        self._code = run, join = native(_run_on_team), native(_join_team)
        words = run.address, gomp_parallel, join.address, min(threads, _TEAM_SEATS)
        self._words = (ctypes.c_int64 * len(words))(*words)
        self.address = ctypes.addressof(self._words)


@functools.cache
def _compiled() -> tuple[Any, Any]:
    return native(_serve), native(_run)


class Board:
    """A board and its workers. It is never freed, because they outlive the interpreter."""

    def __init__(self) -> None:
        size = _SEATS + (1 + MAX_WORKERS) * _SEAT_WORDS
        self.address: int = _new_memory(size, 8)
        self._words = (ctypes.c_int64 * size).from_address(self.address)
        self._words[RUN], self._words[_NAP] = _compiled()[1].address, _new_lock()
        self._started = 0

    def staff(self, workers: int) -> None:
        """Use this many workers from now on, or as many as the system will start."""
        while self._started < min(workers, MAX_WORKERS):
            number = self._started + 1  # the caller has the first seat
            seat = _SEATS + number * _SEAT_WORDS
            self._words[seat + _NUMBER] = number
            self._words[seat + _BOARD], self._words[seat + _LOCK] = self.address, _new_lock()
            if _new_thread(_compiled()[0].address, self.address + 8 * seat) == -1:
                break
            self._started += 1
        self._words[_WORKERS] = min(workers, self._started)

    def run(self, task: int, argument: int, count: int) -> None:
        """Call the C function ``task(argument, index)`` for each index below ``count``."""
        _compiled()[1].ctypes(self.address, task, argument, count)
