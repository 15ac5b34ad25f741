"""The optimizers' kernels, compiled and assembled for real GPUs with no driver."""

import inspect
import re
from dataclasses import replace

import numpy as np
import pytest

import oarlock as ol
from oarlock._engine import cuda_scalars, passes
from oarlock._engine.schedule import VALUES, pass_number
from oarlock._kernels import cuda_rows
from oarlock._kernels.passes import cuda
from tests.optimizer.common import OPTIMIZERS, each_dtype
from tests.optimizer.staged import STAGED
from tests.ptx.compiling import compiled, vector_bytes

#: A pass that reads a slot for each row or column takes one element at a time.
BROADCASTING = [ol.optimizer.Adafactor]
each_streaming = pytest.mark.parametrize(
    "cls", [cls for cls in OPTIMIZERS if cls not in BROADCASTING], ids=lambda cls: cls.__name__
)


def variant_of(cls, dtype, grad=None, sparse=False, **options):
    weight, gradient = np.zeros((2, 2), dtype), np.ones((2, 2), grad or dtype)
    optimizer = cls(0.01, parameters=[weight], **options)
    optimizer.apply_gradients([(weight, ol.SparseRows([0, 1], gradient) if sparse else gradient)])
    return optimizer._stepper._executor._bindings[0].variant


def assert_streams_in_vectors(kernel, work):
    """Check that a kernel moves every stream of a pass in 128 bits, with all else in registers."""
    read, written = (
        [stream.dtype.itemsize for stream in streams if stream.dtype is not None]
        for streams in (work.reads, getattr(work, "writes", ()))
    )
    lanes = 16 // min(read + written)
    for code in compiled(kernel):
        assert code.spilled == 0
        if work.real == ol.float32:
            assert code.registers <= 128  # two blocks of 256 threads fit in a multiprocessor
        assert not re.search(r"\.local|\bcall\b", code.ptx)
        assert vector_bytes(code.ptx, "ld") >= lanes * sum(read)
        assert vector_bytes(code.ptx, "st") >= lanes * sum(written)
        assert not re.search(r"\b(ld|st)\.global\S*\.v(2\.[a-z]32|\d\.[a-z]16)", code.ptx)
        if written:  # norms are summed in float64
            assert (".f64" in code.ptx) == (work.real == ol.float64)


def assert_good_pass(work):
    assert_streams_in_vectors(cuda.kernel_of(work), work)


def assert_good_update(variant):
    work = passes.update_pass(variant)
    # Only Prodigy's stage reads its constant slot, so the rule's load of it is compiled away.
    end = len(work.reads) - sum(slot.constant for slot in variant.rule.slots)
    assert_streams_in_vectors(cuda.kernel_of(work), replace(work, reads=work.reads[:end]))


@each_streaming
@each_dtype
def test_every_rule_streams_vectors_in_its_own_precision(cls, dtype):
    variant = variant_of(cls, dtype)
    assert_good_update(variant)
    if variant.rule.stages:
        work = passes.passes_of(variant, cuda.COLUMNS)[pass_number(0, VALUES)]
        # Muon's direction ignores the weights, so their loads are compiled away.
        reads = work.reads if cls is ol.optimizer.Lamb else (work.reads[0], *work.reads[3:])
        if cls is ol.optimizer.Prodigy:  # its estimate ignores the two moments
            reads = (*work.reads[:-4], *work.reads[-2:])
        assert_streams_in_vectors(cuda.kernel_of(work), replace(work, reads=reads))


@each_streaming
@pytest.mark.parametrize("dtype", [ol.float16, ol.bfloat16], ids=str)
def test_so_does_every_rule_with_stochastic_rounding_and_clipping_by_value(cls, dtype):
    options = {"multi_precision": False, "grad_clip": ol.nn.ClipGradByValue(1.0)}
    if "use_lowprecision_moment" in inspect.signature(cls).parameters:
        options["use_lowprecision_moment"] = True
    assert_good_update(variant_of(cls, dtype, **options))


@pytest.mark.parametrize(
    ("dtype", "grad"), [("float32", "bfloat16"), ("bfloat16", "float32"), ("float64", "float32")]
)
def test_so_does_amsgrad_with_a_gradient_of_another_type(dtype, grad):
    assert_good_pass(passes.update_pass(variant_of(ol.optimizer.AdamW, dtype, grad, amsgrad=True)))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (ol.float32, {"moment_bits": 8}),
        (ol.float32, {"moment_bits": 8, "amsgrad": True, "ema_decay": 0.9}),
        (ol.float16, {"master_bits": 24}),
        (ol.bfloat16, {"moment_bits": 8, "master_bits": 24}),
    ],
)
def test_compact_state_goes_eight_elements_at_a_time(dtype, options):
    work = passes.update_pass(variant_of(ol.optimizer.AdamW, dtype, **options))
    for code in compiled(cuda.kernel_of(work)):
        assert code.spilled == 0
        assert code.registers <= 128
        assert not re.search(r"\.local|\bcall\b|\.f64", code.ptx)
        assert ("shfl.sync" in code.ptx) == work.writes_codes
        for operation, streams in ("ld", work.reads), ("st", work.writes):
            sizes = [stream.dtype.itemsize for stream in streams if stream.dtype is not None]
            assert vector_bytes(code.ptx, operation) >= 8 * (sum(sizes) - sizes.count(1))
            pairs = re.findall(rf"\b{operation}\.global(?:\.nc)?\.v2\.[a-z]32", code.ptx)
            assert len(pairs) >= sizes.count(1)


def test_so_does_a_reduction_of_8_bit_state():
    variant = variant_of(ol.optimizer.Lamb, ol.float32, moment_bits=8)
    work = passes.passes_of(variant, cuda.COLUMNS)[pass_number(0, VALUES)]
    for code in compiled(cuda.kernel_of(work)):
        assert code.spilled == 0
        assert vector_bytes(code.ptx, "ld") >= 8 * 8


@each_dtype
def test_norms_are_read_in_vectors(dtype):
    assert_good_pass(passes.norm_pass(dtype, False))


def test_a_lazy_update_streams_vectors_too():
    variant = variant_of(ol.optimizer.Adam, ol.float32, sparse=True, lazy_mode=True)
    assert variant.listed_grad
    assert_good_pass(passes.update_pass(variant))


@pytest.mark.parametrize("cls", OPTIMIZERS + STAGED, ids=lambda cls: cls.__name__)
def test_the_coefficients_compile_for_the_steps_that_the_gpu_decides(cls):
    for code in compiled(cuda_scalars.kernel_of(variant_of(cls, ol.float32).rule)):
        assert code.spilled == 0
        assert "bar.sync" in code.ptx or "barrier.sync" in code.ptx


@pytest.mark.parametrize("cls", STAGED + BROADCASTING, ids=lambda cls: cls.__name__)
def test_every_pass_of_a_users_stages_compiles_with_no_spill_and_no_atomic(cls):
    for work in passes.passes_of(variant_of(cls, ol.bfloat16), cuda.COLUMNS).values():
        for code in compiled(cuda.kernel_of(work)):
            assert code.spilled == 0
            assert not re.search(r"\b(atom|red)\.", code.ptx)


@pytest.mark.parametrize("real", [ol.float32, ol.float64], ids=str)
def test_sparse_rows_are_summed_without_atomics(real):
    for code in compiled(cuda_rows.sum_kernel(real)):
        assert not re.search(r"\b(atom|red)\.", code.ptx)
        assert (".f64" in code.ptx) == (real == ol.float64)
