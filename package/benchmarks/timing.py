"""The libraries' processes, and the turns that they take."""

import gc
import importlib
import multiprocessing
import os
import signal
import statistics
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks import Workload, library

SAMPLE_SECONDS = 0.001  # shorter calls are timed in a loop of this length
TURN_SECONDS = 0.04
WORKLOAD_SECONDS = 2.5  # all turns together, unless the fewest rounds take longer
FEWEST_ROUNDS, MOST_ROUNDS = 3, 12
PREPARED_SAMPLES = 6  # in a turn of a call that has `before`; the first is dropped
TIMEOUT_SECONDS = 180  # for one setup or turn; the row fails and the run goes on

# In a library's process: each label's call, and its rough time.
_prepared: dict[str, tuple[Callable[[], object], float]] = {}


def _start() -> int:
    # The kernel hangs up a suspended process group whose parent has died.
    os.setpgid(0, 0)
    return os.getpid()


def _prepare(module: str, index: int, label: str) -> float:
    workload = importlib.import_module(module).WORKLOADS[index]
    call = workload.setups[label](*workload.args)
    if hasattr(call, "before"):
        seconds = timeit.timeit(lambda: (call.before(), call()), number=3) / 3
        _prepared[label] = call, seconds
        return seconds
    call()  # compiles, and allocates state
    seconds = timeit.timeit(call, number=1)
    if seconds < TURN_SECONDS:
        seconds = min(timeit.repeat(call, number=1, repeat=3))
    _prepared[label] = call, seconds
    return seconds


def _take_turn(label: str) -> list[float]:
    call, seconds = _prepared[label]
    if hasattr(call, "before"):
        return [timeit.timeit(call, call.before, number=1) for _ in range(PREPARED_SAMPLES)][1:]
    if seconds < TURN_SECONDS:
        call()  # the last library's data is still in the caches
    timer = timeit.Timer(call, "import gc; gc.enable()")  # users run with the collector on
    number = max(1, int(SAMPLE_SECONDS / seconds))
    samples, end = [], time.perf_counter() + TURN_SECONDS
    while not samples or time.perf_counter() < end:
        samples.append(timer.timeit(number) / number)
    return samples


def _release() -> None:
    _prepared.clear()
    gc.collect()
    gc.freeze()  # later collections skip the imported modules


class _Process:
    """A library's process, which is suspended between requests."""

    def __init__(self) -> None:
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._executor.submit(_start).result()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        os.kill(self._pid, signal.SIGCONT)
        result = self._executor.submit(function, *args).result(TIMEOUT_SECONDS)
        os.kill(self._pid, signal.SIGSTOP)
        return result

    def close(self) -> None:
        for child in multiprocessing.active_children():  # it may have crashed
            if child.pid == self._pid:
                child.kill()
        self._executor.shutdown()


class Libraries:
    """The processes of one run, each started when a workload first needs it."""

    def __init__(self) -> None:
        self._processes: dict[str, _Process] = {}

    def _run(self, label: str, function: Callable[..., Any], *args: Any) -> Any:
        name = library(label)
        if name not in self._processes:
            self._processes[name] = _Process()
        try:
            return self._processes[name].run(function, *args)
        except Exception as error:
            self._processes.pop(name).close()
            error.add_note(f"while running {label!r}")
            raise

    def measure(self, module: str, index: int) -> dict[str, float]:
        """Return each label's median seconds for a call of a module's workload."""
        workload: Workload = importlib.import_module(module).WORKLOADS[index]
        samples: dict[str, list[float]] = {label: [] for label in workload.setups}
        try:
            rough = [self._run(label, _prepare, module, index, label) for label in samples]
            rounds = int(WORKLOAD_SECONDS / sum(seconds + TURN_SECONDS for seconds in rough))
            for _ in range(min(max(rounds, FEWEST_ROUNDS), MOST_ROUNDS)):
                for label, taken in samples.items():
                    taken += self._run(label, _take_turn, label)
        finally:
            for name in self._processes.keys() & map(library, samples):
                self._run(name, _release)
        return {label: statistics.median(taken) for label, taken in samples.items()}

    def close(self) -> None:
        """End every process."""
        while self._processes:
            self._processes.popitem()[1].close()
