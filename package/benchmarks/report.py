"""Rows of results: their ratios, the printed table and results.json."""

import datetime
import hashlib
import importlib.metadata
import json
import os
import platform
import re
import subprocess
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any, TypeAlias

from benchmarks import FASTEST, LIMIT, OURS, Workload, library

Row: TypeAlias = dict[str, Any]

_PACKAGES = {"numpy", "numba", "torch", "paddlepaddle", "jax", "optax", "deepspeed"}
_PACKAGES |= {"scipy", "safetensors", "schedulefree", "prodigyopt"}
_GPU_PACKAGES = {"numba-cuda", "cupy-cuda12x", "cupy-cuda13x"}


def make_row(group: str, workload: Workload, seconds: dict[str, float]) -> Row:
    """Return a workload's row, given each label's time."""
    others = [label for label in seconds if library(label) != OURS]
    fastest = min(others, key=lambda label: (library(label) == LIMIT, seconds[label]))
    ratios = {label: time / seconds[OURS] for label, time in seconds.items()}
    ratios[FASTEST] = ratios[fastest]
    met = [ratios[label] >= least for label, least in workload.targets.items()]
    return {
        "group": group,
        "name": workload.name,
        "seconds": {label: float(f"{time:.4g}") for label, time in seconds.items()},
        "fastest": fastest,
        "ratio": float(f"{ratios[FASTEST]:.3g}"),
        "targets": workload.targets,
        "met": all(met) if met else None,
    }


def _best_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row["ratio"])


def duration(seconds: float) -> str:
    for unit, size in ("us", 1e-6), ("ms", 1e-3):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s"


def table(rows: Iterable[Row]) -> str:
    """Return the rows as aligned text, best ratio first."""
    lines = [["workload", OURS, "ratio", "target", "peers"]]
    for row in _best_first(rows):
        seconds = row["seconds"]
        targets = ", ".join(
            f"{least:g}x" if label == FASTEST else f"{least:g}x {label}"
            for label, least in row["targets"].items()
        )
        verdict = {True: " met", False: " MISSED", None: ""}[row["met"]]
        others = sorted(seconds.keys() - {OURS}, key=seconds.get)
        peers = ", ".join(f"{label} {duration(seconds[label])}" for label in others)
        ours, ratio = duration(seconds[OURS]), f"{row['ratio']:g}x"
        lines.append([row["name"], ours, ratio, targets + verdict, peers])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def machine(gpu: bool = False) -> dict[str, Any]:
    """Describe the hardware and the installed libraries. Recording needs Linux."""
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {
        package.name: package.version
        for package in importlib.metadata.distributions()
        if package.name in _PACKAGES or (gpu and package.name in _GPU_PACKAGES)
    }
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
    card = {"gpu": subprocess.check_output(query, text=True).strip()} if gpu else {}
    return card | {
        "cpu": named[1] if named else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "system": f"{platform.system()} {platform.machine()}",
        "date": datetime.date.today().isoformat(),
        "versions": {"python": platform.python_version(), **dict(sorted(versions.items()))},
    }


def record(path: Path, rows: list[Row], defined: Container[tuple[str, str]]) -> None:
    """Merge rows into a results file, keeping the earlier ones that are still defined."""
    old = json.loads(path.read_text()) if path.exists() else {"rows": [], "machines": {}}
    here = machine(gpu=any(row["group"].startswith("gpu") for row in rows))
    key = hashlib.sha256(json.dumps(here).encode()).hexdigest()[:8]
    machines = old["machines"] | {key: here}
    merged = {
        (row["group"], row["name"]): row
        for row in old["rows"] + [row | {"machine": key} for row in rows]
    }
    kept = _best_first(row for name, row in merged.items() if name in defined)
    used = {row["machine"]: machines[row["machine"]] for row in kept}
    path.write_text(json.dumps({"rows": kept, "machines": used}, indent=1) + "\n")
