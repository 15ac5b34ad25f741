"""Small stacks, forks and containers."""

import math
import os

import pytest

import oarlock as ol
from oarlock._runtime import cores
from tests.processes import python

SMALL_STACK = """
import threading, numpy as np, oarlock as ol
def step():
    w = np.zeros((400, 800))[:, ::2]
    optimizer = ol.optimizer.SGD(1.0, [w], grad_clip=ol.nn.ClipGradByGlobalNorm(1e9))
    for gradient in np.ones((400, 400)).T, ol.SparseRows([3], np.ones((1, 400))):
        optimizer.apply_gradients([(w, gradient)])
    print(w.sum())
ol.set_num_threads(1)
step()  # compiles, for which LLVM wants a large stack
threading.stack_size(128 * 1024)
ol.set_num_threads(4)
step()
threading.Thread(target=step).start()
"""


def test_strided_steps_run_on_threads_with_small_stacks():
    assert python("-c", SMALL_STACK).split() == ["-160400.0"] * 3


FORK = """
import os, signal, sys, threading, time, numpy as np, oarlock as ol
def step(cls):
    w = np.zeros(1)
    cls(1.0, parameters=[w]).apply_gradients([(w, [1.0])])
    return w[0]
held = False
def busy():
    return held if sys.argv[1] == "compiling" else "numba" in sys.modules
if sys.argv[1] == "compiling":
    import numba
    def target(): pass
    @numba.extending.overload(target)
    def slowly():  # runs under the compiler's lock
        global held
        held = True
        time.sleep(0.3)
        return lambda: None
    threading.Thread(target=numba.njit(lambda: target())).start()
else:
    threading.Thread(target=step, args=[ol.optimizer.SGD]).start()
while not busy():
    time.sleep(0.001)
if not (child := os.fork()):
    signal.alarm(120)
    print(step(ol.optimizer.Momentum), flush=True)
    os._exit(0)
sys.exit(os.waitpid(child, 0)[1] != 0)
"""


@pytest.mark.parametrize("activity", ["importing", "compiling"])
def test_a_child_forked_while_another_thread_prepares_kernels_can_step(activity):
    assert python("-c", FORK, activity) == "-1.0"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        (
            "5:memory:/docker/x\n4:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        (None, {}, math.inf),
    ],
)
def test_a_containers_quota_is_read(groups, files, expected, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.quota(tmp_path) == expected


def test_a_quota_of_two_cores_on_a_host_with_64_gives_two_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("oarlock._runtime.pool._threads", None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(cores, "quota", lambda: 2)
    assert ol.get_num_threads() == 2
