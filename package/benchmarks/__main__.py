"""The command line."""

import argparse
import importlib
import pkgutil
import sys
import traceback
from pathlib import Path

from benchmarks import Workload, readme, report, timing, workloads

RESULTS = Path(__file__).with_name("results.json")


def _module(group: str) -> str:
    return f"{workloads.__name__}.{group}"


def _workloads(group: str) -> list[Workload]:
    return list(importlib.import_module(_module(group)).WORKLOADS)


def main() -> int:
    """Run the chosen workloads. The status is 1 if any raised; a missed target is only shown."""
    found = pkgutil.iter_modules(workloads.__path__)
    groups = [module.name for module in found if not module.name.startswith("_")]
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time Oarlock and peers.")
    parser.add_argument("groups", nargs="*", metavar="group", help=", ".join(groups))
    parser.add_argument("--only", default="", metavar="TEXT", help="rows whose name holds TEXT")
    parser.add_argument("--record", action="store_true", help=f"merge the rows into {RESULTS.name}")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(groups):
        parser.error(f"no group {', '.join(sorted(unknown))}; choose from {', '.join(groups)}")
    chosen = [
        (group, index, workload)
        for group in options.groups or [name for name in groups if not name.startswith("gpu")]
        for index, workload in enumerate(_workloads(group))
        if options.only.lower() in workload.name.lower()
    ]
    if not chosen:
        parser.error(f"no workload's name holds {options.only!r}")

    rows, failed = [], []
    for number, (group, index, workload) in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] {workload.name}", file=sys.stderr)
        try:
            seconds = timing.measure(_module(group), index)
        except Exception:
            traceback.print_exc()
            failed.append(workload.name)
        else:
            rows.append(report.make_row(group, workload, seconds))
    print(report.table(rows), *(f"FAILED: {name}" for name in failed), sep="\n")
    if options.record:
        defined = {(group, workload.name) for group in groups for workload in _workloads(group)}
        report.record(RESULTS, rows, defined)
        text = readme.updated(readme.README.read_text("utf-8"), RESULTS)
        readme.README.write_text(text, "utf-8")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
