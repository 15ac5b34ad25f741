"""The benchmark harness: its arithmetic, its results file and its processes."""

import importlib
import json
import multiprocessing
import os
import pkgutil

import pytest

from benchmarks import Workload, report, timing, workloads
from benchmarks.__main__ import RESULTS
from tests.processes import python


def row(name, target=None, **seconds):
    return report.make_row("group", Workload(name, dict.fromkeys(seconds), target=target), seconds)


def test_the_ratio_is_to_the_fastest_peer_and_not_to_the_limit():
    result = row("a", oarlock=2.0, torch=8.0, paddle=6.0, limit=1.0)
    assert (result["fastest"], result["ratio"], result["met"]) == ("paddle", 3.0, None)
    assert row("a", oarlock=2.0, limit=1.0)["ratio"] == 0.5


@pytest.mark.parametrize(
    ("target", "met"), [(3, True), (3.1, False), ({"fastest": 3, "limit": 0.9}, False)]
)
def test_every_target_must_be_met(target, met):
    assert row("a", target, oarlock=2.0, torch=6.0, limit=1.0)["met"] is met


def test_the_table_puts_the_best_ratio_first():
    rows = [row("slow", 2, oarlock=1e-3, torch=1e-3), row("quick", oarlock=2e-6, torch=1e-5)]
    assert [" ".join(line.split()) for line in report.table(rows).splitlines()[1:]] == [
        "quick 2 us 5x torch 10 us",
        "slow 1 ms 1x 2x MISSED torch 1 ms",
    ]


def test_recording_replaces_keeps_and_drops_rows(tmp_path):
    path = tmp_path / "results.json"
    first = [row(name, oarlock=1.0, torch=2.0) for name in "abc"]
    report.record(path, first, {("group", name) for name in "abc"})
    report.record(path, [row("b", oarlock=1.0, torch=4.0)], {("group", name) for name in "ab"})
    results = json.loads(path.read_text())
    assert [(row["name"], row["ratio"]) for row in results["rows"]] == [("b", 4), ("a", 2)]
    assert "numpy" in results["machines"][results["rows"][0]["machine"]]["versions"]


def test_libraries_have_their_own_processes_and_survive_a_failure(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(
        "import os, pathlib\n"
        "from benchmarks import Workload\n"
        "def note(name):\n"
        "    pathlib.Path(__file__).with_name(name).write_text(str(os.getpid()))\n"
        "    return os.getpid\n"
        "labels = ['oarlock', 'peer a', 'peer b']\n"
        "WORKLOADS = [\n"
        "    Workload('broken', {'oarlock': lambda: os.getpid, 'peer': lambda: 1 / 0}),\n"
        "    Workload('fine', {label: lambda label=label: note(label) for label in labels}),\n"
        "]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(timing, "MOST_ROUNDS", 1)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(ZeroDivisionError, match="while running 'peer'"):
        timing.measure("planted", 0)
    labels = list(timing.measure("planted", 1))
    ours, first, second = (int((tmp_path / label).read_text()) for label in labels)
    assert os.getpid() != ours != first == second
    assert not {ours, first} & {child.pid for child in multiprocessing.active_children()}
    timing.measure("planted", 1)
    assert int((tmp_path / "oarlock").read_text()) != ours


def test_groups_name_their_rows_once_and_import_no_library():
    groups = [module.name for module in pkgutil.iter_modules(workloads.__path__)]
    modules = [f"{workloads.__name__}.{group}" for group in groups if not group.startswith("_")]
    for module in modules:
        names = [workload.name for workload in importlib.import_module(module).WORKLOADS]
        assert len(set(names)) == len(names) > 0
    script = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    loaded = python("-c", script)
    assert not {"numba", "torch", "paddle", "jax"} & set(loaded.split())


@pytest.mark.parametrize("group", ["training", "ops", "matmul", "functional"])
def test_jitted_jax_is_a_peer_wherever_it_can_do_the_work(group):
    rows = importlib.import_module(f"{workloads.__name__}.{group}").WORKLOADS
    recorded = {row["name"]: row["seconds"] for row in json.loads(RESULTS.read_text())["rows"]}
    for row in rows:
        if not row.name.startswith("rand"):
            assert recorded[row.name].keys() & row.setups.keys() & {"jax", "optax"}, row.name
