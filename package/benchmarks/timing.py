"""The libraries' processes, and the turns that they take."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import statistics
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from benchmarks import Workload, library

SAMPLE_SECONDS = 0.001  # shorter calls are timed in a loop of this length
TURN_SECONDS = 0.04
WORKLOAD_SECONDS = 2  # all turns together, unless the fewest rounds take longer
FEWEST_ROUNDS, MOST_ROUNDS = 3, 12
PREPARED_SAMPLES = 6  # in a turn of a call that has `before`; the first is dropped
TIMEOUT_SECONDS = 180  # for one setup or turn; the row fails and the run goes on

# glibc then keeps what is freed, as it comes to in a long run. Otherwise a peer's time for a large
# result would be mostly faults on fresh pages, and would vary tenfold with its earlier blocks.
KEPT_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}

# In a library's process: each label's call.
_calls: dict[str, Callable[[], object]] = {}


def _start() -> int:
    # The kernel hangs up a suspended process group whose parent has died.
    os.setpgid(0, 0)
    return os.getpid()


def _set_up(module: str, index: int, label: str) -> None:
    workload = importlib.import_module(module).WORKLOADS[index]
    call = _calls[label] = workload.setups[label](*workload.args)
    getattr(call, "before", int)()
    call()  # compiles, and allocates state
    gc.collect()
    gc.freeze()  # later collections skip the imported modules


def _rough_time(label: str) -> float:
    call = _calls[label]
    if hasattr(call, "before"):
        return timeit.timeit(lambda: (call.before(), call()), number=2) / 2
    seconds = timeit.timeit(call, number=1)
    if seconds < TURN_SECONDS:
        seconds = min(timeit.repeat(call, number=1, repeat=3))
    return seconds


def _take_turn(label: str, seconds: float) -> list[float]:
    call = _calls[label]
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


def measure(module: str, index: int) -> dict[str, float]:
    """Return each label's median seconds for a call of a module's workload, in fresh processes."""
    workload: Workload = importlib.import_module(module).WORKLOADS[index]
    samples: dict[str, list[float]] = {label: [] for label in workload.setups}
    processes: dict[str, _Process] = {}
    os.environ.update(KEPT_MEMORY)

    def run(label: str, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return processes[library(label)].run(function, *args)
        except Exception as error:
            error.add_note(f"while running {label!r}")
            raise

    with contextlib.ExitStack() as stack:

        def start(name: str) -> None:
            processes[name] = stack.enter_context(contextlib.closing(_Process()))
            for label in samples:
                if library(label) == name:
                    run(label, _set_up, module, index, label)

        with ThreadPoolExecutor(os.cpu_count()) as pool:  # nothing is timed yet
            list(pool.map(start, dict.fromkeys(map(library, samples))))
        rough = {label: run(label, _rough_time, label) for label in samples}
        rounds = int(WORKLOAD_SECONDS / sum(seconds + TURN_SECONDS for seconds in rough.values()))
        for _ in range(min(max(rounds, FEWEST_ROUNDS), MOST_ROUNDS)):
            for label, taken in samples.items():
                taken += run(label, _take_turn, label, rough[label])
    return {label: statistics.median(taken) for label, taken in samples.items()}
