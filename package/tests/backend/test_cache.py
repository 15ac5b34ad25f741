"""The disk cache is used, is never stale and never stops a run."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oarlock as ol
from oarlock._backend import cache
from tests.processes import python

PROGRAM = """
import numpy as np, oarlock as ol, helpers
from helpers import scaled
class Own(ol.optimizer.Optimizer):
    @staticmethod
    def rule(param, grad, state, coefficients):
        return param - scaled(grad) + helpers.SHIFT, state
w = np.zeros(1)
Own(1.0, [w]).apply_gradients([(w, np.ones(1))])
print(w[0])
"""
HELPERS = "SHIFT, FACTOR = {}, {}\ndef scaled(value):\n    return value {} FACTOR\n"


@pytest.fixture
def run(tmp_path):
    def run(shift=0.0, factor=2.0, operator="*", folder=tmp_path / "cache"):
        (tmp_path / "helpers.py").write_text(HELPERS.format(shift, factor, operator))
        return float(python("-B", tmp_path / "main.py", OARLOCK_CACHE_DIR=str(folder)))

    (tmp_path / "main.py").write_text(PROGRAM)
    return run


def stamps(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.iterdir()}


def test_entries_are_shared_reused_replaced_when_damaged_and_never_stale(run, tmp_path):
    folder = tmp_path / "cache"
    assert run(folder=tmp_path / "helpers.py" / "unwritable") == -2
    with ThreadPoolExecutor(2) as threads:  # two processes fill the empty cache at once
        programs = [("-B", tmp_path / "main.py")] * 2
        results = threads.map(lambda p: python(*p, OARLOCK_CACHE_DIR=str(folder)), programs)
        assert list(results) == ["-2.0", "-2.0"]
    before = stamps(folder)
    assert before
    assert (run(), stamps(folder)) == (-2, before)
    assert (run(shift=5.0), run(factor=4.0), run(operator="/")) == (3, -4, -0.5)
    smallest = min((folder / name for name in before), key=os.path.getsize)
    smallest.write_bytes(smallest.read_bytes()[:-9])
    assert run() == -2
    assert stamps(folder)[smallest.name] != before[smallest.name]


def test_an_edit_to_the_backend_is_seen(tmp_path):
    copy = shutil.copytree(os.path.dirname(ol.__file__), tmp_path / "oarlock")
    with (copy / "_backend" / "engine" / "element.py").open("a") as file:
        file.write("# edited\n")
    program = "from oarlock._backend import cache; print(cache._SOURCES)"
    assert python("-c", program) == cache._SOURCES
    assert python("-c", program, PYTHONPATH=str(tmp_path)) != cache._SOURCES


FACTOR = 1.0


def test_a_new_optimizer_sees_a_global_that_changed_in_this_process(monkeypatch):
    class Own(ol.optimizer.Optimizer):
        @staticmethod
        def rule(param, grad, state, coefficients):
            return param - FACTOR * grad, state

    for factor in (2.0, 3.0):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        w = np.zeros(1)
        Own(1.0, [w]).apply_gradients([(w, np.ones(1))])
        assert w[0] == -factor
