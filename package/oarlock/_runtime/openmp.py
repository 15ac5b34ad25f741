"""Borrowing the OpenMP threads of a library, which spin after its work and would hold our cores."""

import ctypes
import functools
import os
from pathlib import Path

from oarlock._runtime import pool
from oarlock._runtime.workers import OpenMPQueue

_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a Linux process


@functools.cache
def _team(library: str, process: int) -> OpenMPQueue | None:
    """Look once in each process."""
    stat = Path("/proc/self/stat")
    if not stat.exists():
        return None
    flags = int(stat.read_bytes().rpartition(b")")[2].split()[6])
    # GNU OpenMP waits for ever for the threads that a forked child has lost.
    if flags & _FORKED_WITHOUT_EXEC:
        return None
    function = getattr(ctypes.CDLL(library), "GOMP_parallel", None)
    address = function and ctypes.cast(function, ctypes.c_void_p).value
    return OpenMPQueue(address, pool.get_num_threads()) if address else None


def team_of(library: str) -> int:
    """Return the address of a work queue run by a loaded library's threads, or 0 if it has none."""
    team = _team(library, os.getpid())
    return team.address if team else 0
