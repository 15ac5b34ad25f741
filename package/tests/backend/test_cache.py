"""The disk cache is used, is never stale and never stops a run."""

import os
import shutil
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oarlock as ol
from oarlock._runtime import cache
from oarlock._runtime.fingerprint import Fingerprint, fingerprint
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


def test_a_rule_from_a_module_that_cannot_be_imported_runs_again(tmp_path):
    (tmp_path / "helpers.py").write_text(HELPERS.format(0.0, 2.0, "*"))
    (tmp_path / "main.py").write_text(f"exec({PROGRAM!r}, {{'__name__': 'plugin'}})")
    for _ in range(2):
        assert python("-B", tmp_path / "main.py", OARLOCK_CACHE_DIR=str(tmp_path / "c")) == "-2.0"


def test_an_edit_to_the_backend_is_seen(tmp_path):
    copy = shutil.copytree(os.path.dirname(ol.__file__), tmp_path / "oarlock")
    with (copy / "_engine" / "__init__.py").open("a") as file:
        file.write("# edited\n")
    program = "from oarlock._runtime import cache; print(cache._SOURCES)"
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


def test_the_names_of_a_helpers_arguments_are_part_of_its_fingerprint():
    assert fingerprint(lambda old, new: old - new) != fingerprint(lambda new, old: new - old)


def own(rule):
    weight = np.zeros(1)
    optimizer = type("Own", (ol.optimizer.Optimizer,), {"rule": staticmethod(rule)})(1.0, [weight])
    return lambda: optimizer.apply_gradients([(weight, np.ones(1))]) or weight[0]


def test_a_rule_is_compiled_from_the_values_that_it_was_fingerprinted_with():
    config, table = types.ModuleType("config"), np.array([2.0])
    config.inner = types.ModuleType("inner")
    exec("GAIN = 2.0\ndef gain():\n    return GAIN", vars(config))
    config.lazy = types.ModuleType("lazy")
    config.lazy.__getattr__ = lambda name: getattr(config.inner, name)
    config.inner.GAIN, pair = 2.0, (table, 0)
    rules = [
        lambda p, g, s, c: (p - config.GAIN, s),
        lambda p, g, s, c: (p - config.gain(), s),
        lambda p, g, s, c: (p - config.inner.GAIN, s),
        lambda p, g, s, c: (p - config.lazy.GAIN, s),
        lambda p, g, s, c: (p - table[0], s),
        lambda p, g, s, c: (p - pair[0][0], s),
    ]
    earlier = list(map(own, rules))
    config.GAIN = config.inner.GAIN = table[0] = 3.0
    assert [step() for step in earlier] == [-2] * len(rules)
    assert [own(rule)() for rule in rules] == [-3] * len(rules)


@pytest.mark.parametrize(
    "decorator",
    ["numba.vectorize", "numba.njit", "numba.cfunc('float64(float64)')"],
    ids=["vectorize", "njit", "cfunc"],
)
def test_a_helper_that_cannot_be_fingerprinted_is_never_stored(decorator, tmp_path):
    (tmp_path / "main.py").write_text(PROGRAM)
    for factor in 2.0, 3.0:
        helper = f"@{decorator}\ndef scaled(value):\n    return value * {factor}\n"
        (tmp_path / "helpers.py").write_text(f"import numba\nSHIFT = 0.0\n{helper}")
        assert float(python("-B", tmp_path / "main.py")) == -factor


def test_an_entry_is_not_written_if_it_is_incomplete_or_the_source_has_changed(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(tmp_path))
    cache.CacheEntry(Fingerprint("a", complete=False), "target").write(b"code")
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_sources", lambda: "upgraded")
        cache.CacheEntry(Fingerprint("a", complete=True), "target").write(b"code")
    assert not os.listdir(tmp_path)
    (entry := cache.CacheEntry(Fingerprint("a", complete=True), "target")).write(b"code")
    assert entry.read() == b"code"


def test_all_of_our_own_kernels_can_be_stored():
    program = """
import numpy as np, oarlock as ol
from oarlock._runtime import cache
from tests.optimizer.common import OPTIMIZERS, normal, trained
made = cache.CacheEntry.__init__
def noted(self, identity, target):
    print(identity.complete)
    made(self, identity, target)
cache.CacheEntry.__init__ = noted
for cls in OPTIMIZERS:
    trained(cls, normal([(3, 2)], 0, ol.bfloat16), grad_clip=ol.nn.ClipGradByGlobalNorm(1))
ol.matmul(*[ol.ones([3, 3], "float16")] * 2), ol.randperm(5000)
"""
    assert set(python("-c", program).split()) == {"True"}
