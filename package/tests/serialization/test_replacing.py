"""Whatever happens during a save, the path holds one whole checkpoint."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oarlock as ol
from oarlock.serialization._replacing import replacing
from tests.serialization.common import python

KILL_SAVERS = """
import itertools, os, signal, sys, time, numpy as np, oarlock as ol
for delay in np.linspace(0, 0.05, 60):
    if not (saver := os.fork()):
        signal.alarm(10)  # lest it outlive a parent that fails
        for step in itertools.count():
            ol.save({"step": step, "weights": np.full(2**19, step)}, sys.argv[1])
    time.sleep(delay)
    os.kill(saver, signal.SIGKILL)
    os.waitpid(saver, 0)
    state = ol.load(sys.argv[1])
    print(np.all(state["weights"] == state["step"]))
"""
SAVE_AT_EXIT = """
import atexit, sys, numpy as np, oarlock as ol
atexit.register(lambda: print("numba" in sys.modules))
atexit.register(ol.save, {"step": 1, "weights": np.ones(2**20)}, sys.argv[1])
ol.save(np.ones(2**20), sys.argv[1])
"""
FILL_THE_DISK = """
import resource, sys, numpy as np, oarlock as ol
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
try:
    ol.save(np.ones(2**20), sys.argv[1])
except OSError as error:
    print(error.errno)
"""


@pytest.fixture
def path(tmp_path):
    ol.save({"step": -1, "weights": np.full(3, -1.0)}, tmp_path / "run")
    return tmp_path / "run"


def whole_step(path):
    state = ol.load(path)
    assert np.all(state["weights"] == state["step"])
    return state["step"]


def test_killing_a_save_never_loses_the_earlier_file(path):
    with python("-c", KILL_SAVERS, path) as child:
        assert child.stdout.read().split() == ["True"] * 60
    unfinished = list(path.parent.glob(".run.*.tmp"))
    assert unfinished, "no kill fell inside a save"
    for file in unfinished:
        file.unlink()


def test_a_write_that_fails_leaves_only_the_earlier_file(path):
    with python("-c", FILL_THE_DISK, path) as child:
        assert int(child.stdout.read()) == errno.EFBIG
    assert whole_step(path) == -1
    assert os.listdir(path.parent) == ["run"]


def test_a_save_works_at_exit_and_needs_no_compiler(path):
    with python("-c", SAVE_AT_EXIT, path) as child:
        assert child.stdout.read() == "False\n"
    assert whole_step(path) == 1


def test_the_new_file_is_synced_whole_before_it_replaces_the_old(path, monkeypatch):
    seen = []
    monkeypatch.setattr(
        os, "fsync", lambda fd: seen.append((os.fstat(fd).st_size, whole_step(path)))
    )
    ol.save("new", path)
    assert seen[-1] == (path.stat().st_size, -1)


def test_an_error_that_only_an_early_sync_reports_fails_the_save(path, monkeypatch):
    reported = threading.Event()

    def fail_once(descriptor):
        if not reported.is_set():
            reported.set()
            raise OSError(errno.EIO, "the disk failed")

    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(OSError, match="the disk failed"), replacing(str(path)):
        assert reported.wait(10)
    assert whole_step(path) == -1


def test_savers_and_loaders_can_share_a_path_and_changing_arrays(path):
    weights = np.zeros(2**18)

    def work(_):
        for _ in range(5):
            np.add(weights, 1, out=weights)
            ol.save(weights, path)
            assert ol.load(path).shape == weights.shape

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert os.listdir(path.parent) == ["run"]


def test_a_link_and_the_files_permissions_survive(path):
    path.chmod(0o640)
    link = path.with_name("latest")
    link.symlink_to(path.name)
    ol.save("new", link)
    assert link.is_symlink()
    assert (ol.load(path), path.stat().st_mode & 0o777) == ("new", 0o640)


def test_a_new_file_gets_its_folders_and_the_usual_permissions(tmp_path):
    path, usual = tmp_path / "a" / "b" / ("n" * 255), tmp_path / "usual"
    ol.save(1, path)
    usual.touch()
    assert (ol.load(path), path.stat().st_mode) == (1, usual.stat().st_mode)


def test_a_folder_or_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for wrong in tmp_path, tmp_path / "pipe", f"{tmp_path}/new/":
        with pytest.raises(ValueError, match="path must name a file"):
            ol.save(1, wrong)
    assert os.listdir(tmp_path) == ["pipe"]
