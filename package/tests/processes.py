"""Running a program in a new Python process that can import what this one can."""

import os
import subprocess
import sys


def environment(**variables):
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables


def python(*arguments, timeout=300, **variables):
    """Return what the process prints; it must succeed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()
