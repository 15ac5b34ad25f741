"""The kernels of the tensor operations, compiled and assembled for real GPUs with no driver."""

import pytest

import oarlock as ol
from oarlock._dtypes import bfloat16, float32
from oarlock._kernels.operations import cuda as routines
from oarlock._kernels.operations import lines, rewriting, rows, sums
from oarlock._kernels.passes import cpu, cuda
from oarlock._kernels.passes.description import Map
from oarlock.autograd import _run
from oarlock.optimizer._schedule_free import average
from tests.ops.cases import CASES
from tests.ptx.compiling import compiled, vector_bytes


def passes_of(dtype, names, monkeypatch):
    """Return the passes that some operations and their gradients use."""
    found, kernel_of = {}, cpu.kernel_of
    monkeypatch.setattr(_run, "_routines", {})
    monkeypatch.setattr(sums, "_CPU_COLUMNS", sums._GPU_COLUMNS)
    monkeypatch.setattr(rows, "_SHORT", 0)
    monkeypatch.setattr(lines, "can_read", lambda view: False)
    monkeypatch.setattr(cpu, "kernel_of", lambda work: kernel_of(found.setdefault(work, work)))
    for name in names:
        CASES[name].function(*map(ol.Parameter, CASES[name].inputs(dtype))).backward()
    assert found
    return found


@pytest.mark.parametrize(
    ("dtype", "names"),
    [("float32", CASES), ("float64", ["tanh", "log", "softmax"]), ("bfloat16", ["exp", "mean"])],
    ids=["float32", "float64", "bfloat16"],
)
def test_no_kernel_spills_and_plain_maps_move_whole_vectors(dtype, names, monkeypatch):
    for work in passes_of(dtype, names, monkeypatch):
        for code in compiled(cuda.kernel_of(work)):
            assert code.spilled == 0
            if isinstance(work, Map) and work.reads and not work.is_broadcast:
                assert vector_bytes(code.ptx, "ld") >= 16
                assert vector_bytes(code.ptx, "st") >= 16


def test_the_kernel_that_stores_the_calls_keeps_them_in_registers():
    for code in compiled(routines.store_words):
        assert ".local" not in code.ptx


@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
def test_the_pass_that_lends_an_average_does_not_spill(dtype):
    work = rewriting._pass_of(average, (dtype, float32), True)
    for code in compiled(cuda.kernel_of(work)):
        assert code.spilled == 0
