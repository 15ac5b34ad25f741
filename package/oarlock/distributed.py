"""Data-parallel training over MPI, for models made of arrays or Oarlock's tensors."""

import contextlib
import importlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from oarlock import _checks
from oarlock._adapters import Adapter, adapter_for
from oarlock._adapters.gradients import converted_for
from oarlock._dtypes import COMPUTE, Array
from oarlock._runtime import devices
from oarlock.optimizer._machinery import groups
from oarlock.tensor import SparseRows, Tensor

__all__ = ["average_gradients", "broadcast_parameters"]

_MESSAGE_BYTES = 2**25
_ABSENT, _SPARSE, _DENSE = range(3)


def _mpi() -> Any:
    try:
        return importlib.import_module("mpi4py.MPI")
    except ModuleNotFoundError as error:
        raise RuntimeError(
            "oarlock.distributed needs mpi4py; install Oarlock with its mpi extra: "
            "pip install '.[mpi]' in a checkout"
        ) from error


@contextlib.contextmanager
def _failing_together(comm: Any) -> Iterator[None]:
    """Tell the other ranks of an error here, or they would wait for ever in `_exchange_notes`."""
    try:
        yield
    except Exception as error:
        comm.allgather(f"{type(error).__name__}: {error}")
        raise


def _exchange_notes(comm: Any, call: str, arrays: list[Any], note: Any = None) -> list[Any]:
    """Return every rank's note, having checked that all are in one call with like parameters."""
    layout = [(array.shape, array.dtype.char, array.itemsize) for array in arrays]
    reports = comm.allgather(((call, zlib.crc32(repr(layout).encode())), note))
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise RuntimeError(f"rank {rank} failed with {report}")
    for rank, (signature, _) in enumerate(reports):
        if signature != reports[0][0]:
            raise ValueError(
                f"rank {rank} differs from rank 0; every rank must make the same call, with "
                "parameters of the same shapes and types, in the same order"
            )
    return [note for _, note in reports]


def _messages(flat: Array) -> Iterator[Array]:
    length = _MESSAGE_BYTES // flat.itemsize
    return (flat[start : start + length] for start in range(0, flat.size, length))


def _parts(flat: Array, arrays: list[Any]) -> Iterator[Array]:
    """Cut a buffer into the shapes of some arrays."""
    start = 0
    for array in arrays:
        yield flat[start : start + array.size].reshape(array.shape)
        start += array.size


def _buckets(arrays: list[Any]) -> Iterator[list[Any]]:
    """Gather arrays of one type into lists that fill about one message."""
    for dtype in dict.fromkeys(array.dtype for array in arrays):
        bucket: list[Any] = []
        size = 0
        for array in (array for array in arrays if array.dtype == dtype):
            if bucket and size + array.nbytes > _MESSAGE_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(array)
            size += array.nbytes
        yield bucket


def broadcast_parameters(parameters: Iterable[Any], root: int = 0, *, comm: Any = None) -> None:
    """Broadcast the parameters of one rank to all the others, overwriting theirs in place.

    Parameters
    ----------
    parameters : iterable
        Tensors, arrays, ``(name, parameter)`` pairs or a dict by name, in one order on all ranks.
    root : int, default 0
        The source rank, whose values are kept, counted from 0.
    comm : mpi4py.MPI.Comm, optional
        The MPI communicator, whose ranks must all make this call. By default, ``COMM_WORLD``.

    Raises
    ------
    ValueError
        On every rank, if their parameters differ in shape or dtype.
    RuntimeError
        If mpi4py is not installed, or another rank failed in this call.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> from mpi4py import MPI
    >>> w = np.full(2, MPI.COMM_WORLD.rank + 1.0)
    >>> ol.distributed.broadcast_parameters([w])
    >>> w
    array([1., 1.])
    """
    comm = _mpi().COMM_WORLD if comm is None else comm
    with _failing_together(comm):
        root = _checks.integer("root", root, at_least=0)
        if root >= comm.size:
            raise ValueError(f"root must be below {comm.size}, the number of ranks, not {root}")
        given = [parameter for _, parameter in groups.named(parameters)]
        if not given:
            raise ValueError("parameters is empty; if it was a generator, make it anew")
        adapter = _adapter_of_whole(given)
        arrays = adapter.arrays()
        if any(isinstance(array, np.ndarray) and not array.flags.writeable for array in arrays):
            raise ValueError("a parameter is read-only; pass a copy")
    _exchange_notes(comm, f"broadcast from {root}", arrays)
    for bucket in _buckets(arrays):
        flat = np.empty(sum(array.size for array in bucket), bucket[0].dtype)
        parts = list(zip(bucket, _parts(flat, bucket), strict=True))
        if comm.rank == root:
            for array, part in parts:
                part[...] = devices.move(array, "cpu")
        for message in _messages(flat.view(np.uint8)):
            comm.Bcast(message, root)
        if comm.rank != root:
            for array, part in parts:
                with devices.using(place := devices.place_of(array)):
                    array[...] = devices.move(part, place)
    for index, array in enumerate(arrays):
        adapter.watch(index, array)
    adapter.written()


def _adapter_of_whole(parameters: list[object]) -> Adapter:
    adapter = adapter_for(parameters)
    if any(map(adapter.shard_of, range(len(parameters)))):
        raise ValueError("each rank holds another part of a sharded DTensor; leave it to PyTorch")
    return adapter


def _read(parameters: Any) -> tuple[list[Any], list[Any], bool]:
    """Return the parameters, their gradients, and whether they hold those themselves."""
    items = groups.listed(parameters)
    if not items:
        raise ValueError("parameters is empty; if it was a generator, make it anew")
    if all(isinstance(item, tuple | list) and not isinstance(item[0], str) for item in items):
        return [parameter for parameter, _ in items], [gradient for _, gradient in items], False
    given = [parameter for _, parameter in groups.named(items)]
    if not all(isinstance(parameter, Tensor) for parameter in given):
        raise TypeError(
            "parameters must be Oarlock's tensors, or else (parameter, gradient) pairs; a PyTorch "
            "or Paddle model is averaged by its own framework's data-parallel wrapper"
        )
    return given, adapter_for(given).gradients(), True


def _dense_mean(comm: Any, arrays: list[Any], gradients: list[Any], share: float) -> list[Array]:
    """Return the sum over the ranks of ``share`` times each gradient, all of one type."""
    flat = np.empty(sum(array.size for array in arrays), COMPUTE[arrays[0].dtype])
    parts = list(_parts(flat, arrays))
    with np.errstate(all="ignore"):  # a gradient that is not finite is the optimizer's to handle
        for part, gradient in zip(parts, gradients, strict=True):
            if isinstance(gradient, SparseRows):
                gradient = gradient.to_dense(len(part))
            values = 0.0 if gradient is None else devices.move(gradient, "cpu")
            np.multiply(values, share, out=part, dtype=flat.dtype)
    mpi = _mpi()
    for message in _messages(flat):
        comm.Allreduce(mpi.IN_PLACE, message, mpi.SUM)
    return parts


def _sparse_means(comm: Any, arrays: list[Any], gradients: list[Any], share: float) -> list[Any]:
    """Return the rows of all the ranks together, for each parameter."""
    ours = [
        gradient
        and (
            devices.move(gradient.rows, "cpu"),
            devices.move(gradient.values, "cpu").astype(COMPUTE[array.dtype]) * share,
        )
        for array, gradient in zip(arrays, gradients, strict=True)
    ]
    # Before MPI-4 one message holds under 2 GB, and this communicator cuts up a longer one.
    large = importlib.import_module("mpi4py.util.pkl5").Intracomm(comm)
    means = []
    for array, *ranks in zip(arrays, *large.allgather(ours), strict=True):
        rows, values = map(np.concatenate, zip(*filter(None, ranks), strict=True))
        means.append(SparseRows(rows, devices.move(values, devices.place_of(array))))
    return means


def average_gradients(
    parameters: Iterable[Any], *, weight: float = 1.0, comm: Any = None
) -> list[tuple[Any, Any]]:
    """All-reduce the gradients: average each over the ranks, for data-parallel training.

    A gradient that only some ranks have counts as zero on the others, and one that is sparse
    wherever it exists stays sparse. 16-bit gradients are summed in float32.

    Parameters
    ----------
    parameters : iterable
        Tensors, whose ``grad`` is replaced, or ``(parameter, gradient)`` pairs, which are left
        alone. They must be in one order on all ranks.
    weight : float, default 1.0
        This rank's weight in the average, at least 0. Pass its batch size where sizes differ; by
        default all ranks count equally.
    comm : mpi4py.MPI.Comm, optional
        The MPI communicator, whose ranks must all make this call. By default, ``COMM_WORLD``.

    Returns
    -------
    list
        ``(parameter, gradient)`` pairs for ``apply_gradients``.

    Raises
    ------
    ValueError
        On every rank, if their parameters differ in shape or dtype.
    RuntimeError
        If mpi4py is not installed, or another rank failed in this call.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> from mpi4py import MPI
    >>> w = np.zeros(2)
    >>> opt = ol.optimizer.SGD(0.5, parameters=[w])
    >>> pairs = [(w, np.array([1.0, 2.0]))]
    >>> opt.apply_gradients(ol.distributed.average_gradients(pairs, comm=MPI.COMM_WORLD))
    >>> w
    array([-0.5, -1. ])
    """
    comm = _mpi().COMM_WORLD if comm is None else comm
    with _failing_together(comm):
        weight = _checks.real("weight", weight, at_least=0)
        given, gradients, held = _read(parameters)
        arrays = _adapter_of_whole(given).arrays()
        gradients = [
            converted_for(str(index), gradient, array) if gradient is not None and weight else None
            for index, (array, gradient) in enumerate(zip(arrays, gradients, strict=True))
        ]
    ours = bytes(
        _ABSENT if gradient is None else _SPARSE if isinstance(gradient, SparseRows) else _DENSE
        for gradient in gradients
    )
    weights, theirs = zip(*_exchange_notes(comm, "average", arrays, (weight, ours)), strict=True)
    if not sum(weights):
        raise ValueError("weight is 0 on every rank, so there is nothing to average")
    share = weight / sum(weights)
    kinds = np.frombuffer(b"".join(theirs), np.uint8).reshape(len(theirs), -1).max(0).tolist()
    batches: dict[Any, list[int]] = {}
    for index, (kind, array) in enumerate(zip(kinds, arrays, strict=True)):
        if kind != _ABSENT:
            batches.setdefault((kind, kind == _DENSE and COMPUTE[array.dtype]), []).append(index)
    means: list[Any] = [None] * len(given)
    for (kind, _), indices in batches.items():
        reduce = _dense_mean if kind == _DENSE else _sparse_means
        results = reduce(comm, [arrays[i] for i in indices], [gradients[i] for i in indices], share)
        for index, mean in zip(indices, results, strict=True):
            place = devices.place_of(arrays[index])
            means[index] = devices.move(mean, place) if kind == _DENSE else mean
    if held:
        for parameter, mean in zip(given, means, strict=True):
            parameter.grad = mean
    return list(zip(given, means, strict=True))
