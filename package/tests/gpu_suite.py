"""Run the GPU tests: ``python package/tests/gpu_suite.py [--sanitize] [pytest's options]``.

It installs nothing, and needs only pytest beside what Oarlock needs on a GPU. Each file has a
process of its own, since one bad access spoils a whole CUDA context.
"""

import argparse
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
FOLDER = PACKAGE / "tests" / "gpu"
LIBRARIES = re.compile(r"numpy|numba.*|ml.dtypes|cupy.*|torch|pytest")
_NOTHING_SELECTED = 5


def describe_machine():
    """Return the versions and the device, or exit saying what is missing."""
    sys.path.insert(0, str(PACKAGE))
    from oarlock._backend import devices

    found = {f"{each.name} {each.version}" for each in importlib.metadata.distributions()}
    versions = sorted(text for text in found if LIBRARIES.fullmatch(text.split()[0]))
    print(f"Python {platform.python_version()}", *versions, sep=", ", flush=True)
    if devices.simulated():
        return "the simulator"
    try:
        devices.resolve("gpu")
        cuda = devices.cuda()
    except RuntimeError as error:
        sys.exit(str(error))
    card = cuda.get_current_device()
    return f"{card.name!s}, capability {card.compute_capability}"


def run(prefix, file, options):
    """Return whether a file's tests passed, and its line of the table."""
    command = [
        *prefix,
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
    ]
    command += ["--import-mode=importlib", str(file), *options]
    path = os.pathsep.join(filter(None, [str(PACKAGE), os.environ.get("PYTHONPATH")]))
    start = time.perf_counter()
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    passed = done.returncode == 0 or (done.returncode == _NOTHING_SELECTED and bool(options))
    if not passed:
        print((done.stdout + done.stderr)[-20_000:], flush=True)
    counts = re.findall(r"^(\d+ \w+.*) in [\d.]+s", done.stdout, re.MULTILINE) or ["crashed"]
    verdict, seconds = "ok" if passed else "FAILED", time.perf_counter() - start
    return passed, f"{file.stem:<20} {verdict:<6} {seconds:5.0f} s  {counts[-1]}"


def main():
    parser = argparse.ArgumentParser(description="Run the GPU tests.")
    parser.add_argument("--sanitize", action="store_true", help="run under compute-sanitizer")
    chosen, options = parser.parse_known_args()
    prefix = ["compute-sanitizer", "--error-exitcode=1"] if chosen.sanitize else []
    device = describe_machine()
    files = sorted(FOLDER.glob("test_*.py"), key=lambda file: -file.stat().st_size)
    files += [] if device == "the simulator" else [FOLDER / "card_checks.py"]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda file: run(prefix, file, options), files))
    print(f"\nOn {device}:", *sorted(line for _, line in results), sep="\n")
    return 0 if all(passed for passed, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
