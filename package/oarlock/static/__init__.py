"""Static graph mode: build a program once, then run it on each batch."""

from oarlock.ir import Program
from oarlock.static import nn as nn
from oarlock.static._executor import Executor
from oarlock.static._programs import (
    data,
    default_main_program,
    default_startup_program,
    program_guard,
)
from oarlock.static._training import append_backward

__all__ = [
    "Executor",
    "Program",
    "append_backward",
    "data",
    "default_main_program",
    "default_startup_program",
    "program_guard",
]
