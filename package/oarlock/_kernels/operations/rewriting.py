"""Replacing an array's values in one pass, which can also copy the old ones and sum their bits."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oarlock._dtypes import COMPUTE, Array, DType, float64
from oarlock._kernels.operations import calls, copies, maps, routines
from oarlock._kernels.operations.maps import Formula
from oarlock._kernels.operations.recorder import Form, Step
from oarlock._kernels.operations.views import View
from oarlock._kernels.passes import access
from oarlock._kernels.passes.description import SUM, Across, RowBody, Rows, Stream, Team
from oarlock._runtime import devices
from oarlock._runtime.compiler import foreign, scalar
from oarlock._runtime.freezing import frozen
from oarlock._runtime.layout import inverse
from oarlock._runtime.memory import load, store
from oarlock._runtime.structs import struct

#: The elements whose bits are summed together, which float64 holds exactly.
_PIECE = 16384
_LOW_HALF, _HALF_BITS = np.uint64(2**32 - 1), np.uint64(32)


@struct
class _Rewrite(calls.Call):
    """Its arrays are the target, one or two operands, any copy, and the sums of each piece."""

    number: float


_rewrite_at = calls.accessor(_Rewrite)


class Rewritten(NamedTuple):
    """What a pass has left beside the new values."""

    #: For each piece, the sum of the target's bits before and after.
    sums: Array
    #: The old values, if they were to be kept.
    kept: Array | None = None

    def checksum(self, *, after: bool) -> int:
        """Return a number that no layout or device changes. It waits for a GPU."""
        return int(devices.move(self.sums, "cpu")[:, int(after)].sum(dtype=np.int64))


@scalar
def _halves(bits: int) -> np.uint64:
    return (np.uint64(bits) & _LOW_HALF) + (np.uint64(bits) >> _HALF_BITS)


@functools.cache
def _pass_of(formula: Formula, dtypes: tuple[DType, ...], keeps: bool) -> Rows:
    reads = tuple(Stream(at, dtype) for at, dtype in enumerate(dtypes))
    real, bits = COMPUTE[dtypes[0]], np.dtype(f"u{dtypes[0].itemsize}").type
    read, write = access.reader(reads, real), access.writer(reads[:1])
    compute, rounded, as_real = foreign(frozen(formula)), maps.rounder(dtypes[0]), real.type

    def body_for(across: Across) -> RowBody:
        @scalar
        def rewrite_piece(address: int, piece: int, team: Team) -> None:
            thread, threads, _ = team
            call, where = _rewrite_at(address, 0), calls.addresses(address)
            number, first = as_real(call.number), piece * _PIECE
            before = after = np.uint64(0)
            for index in range(first + thread, min(first + _PIECE, call.length), threads):
                old, at = load(where[0], index, bits), (index, 0, 0, 0, 0, 0)
                write(where, at, (rounded(compute(number, *read(where, at))),))
                before += _halves(old)
                after += _halves(load(where[0], index, bits))
                if keeps:
                    store(where[3], index, old)
            all_before = across(team, SUM, np.float64(before))
            all_after = across(team, SUM, np.float64(after))
            if thread == 0:
                store(where[4], 2 * piece, np.float64(all_before))
                store(where[4], 2 * piece + 1, np.float64(all_after))

        return rewrite_piece

    return Rows(body_for)


@functools.lru_cache(1024)
def _routine(
    formula: Formula, number: float, forms: tuple[Form, ...], keeps: bool, on_gpu: bool
) -> routines.Routine:
    def operation(*views: View) -> list[View]:
        order = views[0].memory_order
        target, recorder = views[0].transpose(order), views[0].recorder
        dense = [copies.contiguous(each.transpose(order)) for each in views]
        kept = recorder.empty(target.shape, target.dtype) if keeps else None
        sums = recorder.empty((-(-target.size // _PIECE), 2), float64)
        call = _Rewrite(length=target.size, height=len(sums), width=_PIECE, number=number)
        work = _pass_of(formula, tuple(each.dtype for each in views), keeps)
        recorder.add(Step(work, call, [*dense, *[None] * (3 - len(dense)), kept, sums]))
        if not target.is_contiguous:
            copies.assign(target, dense[0])
        return [sums] if kept is None else [sums, kept.transpose(inverse(order))]

    return routines.record(operation, forms, on_gpu=on_gpu)


def rewrite(
    target: Array, formula: Formula, number: float, operands: Sequence[Array], *, keep: bool
) -> Rewritten:
    """Set each element to ``formula(number, element, *operands)``, for arrays of one shape."""
    place = devices.place_of(target)
    # Arithmetic on an array with no axes gives a scalar, which has no address.
    operands = [np.array(each) if isinstance(each, np.generic) else each for each in operands]
    arrays = [target, *(devices.move(each, place) for each in operands)]
    forms = tuple(Form(each.shape, each.strides, each.dtype) for each in arrays)
    assert all(each.shape == target.shape for each in forms)
    with devices.using(place):
        results = _routine(formula, number, forms, keep, place != "cpu")(arrays)
    assert results is not None
    return Rewritten(*results)
