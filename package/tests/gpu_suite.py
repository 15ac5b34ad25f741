"""Run the GPU tests: ``python package/tests/gpu_suite.py [--sanitize] [--timeout S] [pytest's]``.

It installs nothing, and needs only pytest beside what Oarlock needs on a GPU. Each file has a
process of its own, since one bad access spoils a whole CUDA context. Its result is printed as
soon as it ends, so that a hang costs one file and no more.
"""

import argparse
import importlib.metadata
import os
import platform
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
FOLDER = PACKAGE / "tests" / "gpu"
LIBRARIES = re.compile(r"numpy|numba.*|ml.dtypes|cupy.*|torch|pytest")
_NOTHING_SELECTED = 5
_PYTEST_OPTIONS = ["-q", "--tb=short", "-p", "no:cacheprovider", "--import-mode=importlib"]


def describe_machine():
    """Return the versions and the device, or exit saying what is missing."""
    sys.path.insert(0, str(PACKAGE))
    from oarlock._runtime import devices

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


def output_of(command, timeout):
    """Return a command's status and what it printed. The status is None if it ran out of time."""
    path = os.pathsep.join(filter(None, [str(PACKAGE), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        command,
        env=os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # its children hold the pipe too
            return None, process.communicate()[0]
    return process.returncode, output


def run(prefix, file, options, timeout):
    """Run a file's tests, print its line of results, and say whether they passed."""
    command = [*prefix, sys.executable, "-m", "pytest", *_PYTEST_OPTIONS, str(file), *options]
    start = time.perf_counter()
    status, output = output_of(command, timeout)
    seconds = time.perf_counter() - start
    passed = status == 0 or (status == _NOTHING_SELECTED and bool(options))
    counts = re.findall(r"^(\d+ \w+.*) in [\d.]+s", output, re.MULTILINE) or ["crashed"]
    summary = "timed out" if status is None else counts[-1]
    line = f"{file.stem:<20} {'ok' if passed else 'FAILED':<6} {seconds:5.0f} s  {summary}\n"
    print(line if passed else f"{output[-20_000:]}\n{line}", end="", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description="Run the GPU tests.", allow_abbrev=False)
    parser.add_argument("--sanitize", action="store_true", help="run under compute-sanitizer")
    parser.add_argument("--timeout", type=float, default=450, help="seconds for each file")
    chosen, options = parser.parse_known_args()
    prefix = ["compute-sanitizer", "--error-exitcode=1"] if chosen.sanitize else []
    device = describe_machine()
    print(f"On {device}:", flush=True)
    files = [] if device == "the simulator" else [FOLDER / "card_checks.py"]
    files += sorted(FOLDER.glob("test_*.py"), key=lambda file: -file.stat().st_size)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(lambda file: run(prefix, file, options, chosen.timeout), files))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
