"""A step as the one block of bytes that a GPU is sent, and the launches that execute it.

The block holds the job, the schedule, the address of each task, the listings of the launches and
the descriptors. Room for partial results follows it on the GPU.
"""

import ctypes
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from oarlock._dtypes import Array
from oarlock._engine.binding import Binding
from oarlock._engine.descriptor import Job
from oarlock._engine.passes import Constants
from oarlock._engine.scalars import descriptor_at, job_at
from oarlock._engine.schedule import ENTRY_BYTES, Schedule
from oarlock._kernels.passes import cuda
from oarlock._kernels.passes.description import Pass
from oarlock._runtime import devices
from oarlock._runtime.compiler import kernel, scalar
from oarlock._runtime.memory import load, store
from oarlock._runtime.structs import WORD
from oarlock._runtime.uploads import Upload

_JOB_WORDS = ctypes.sizeof(Job) // WORD


class Launch(NamedTuple):
    """One pass over the tasks that have the same kernel for it."""

    kernel: Callable[[int, int, int], None]
    blocks: int
    #: Where its listing is in the block, in bytes, and how many tasks that has.
    listing: int
    count: int  # type: ignore[assignment]


class Image:
    """All that stays the same while the same parameters have gradients of the same kinds."""

    def __init__(self, schedule: Schedule, bindings: list[Binding]) -> None:
        self._bindings = bindings
        self._schedule = np.frombuffer(
            ctypes.string_at(schedule.start, schedule.end - schedule.start), np.int64
        )
        self._tasks_word = _JOB_WORDS + len(self._schedule)
        sizes = np.array([binding.layout.size for binding in bindings], np.int64)
        first_descriptor = self._tasks_word + len(bindings)
        self._offsets: Array = WORD * (first_descriptor + sizes.cumsum() - sizes)
        self._listings_word = first_descriptor + int(sizes.sum())
        self._listings: list[int] = []
        self._listing_words: Array | None = None
        lengths = np.array([binding.descriptor.length for binding in bindings], np.int64)
        self._end_chunks: Array = (-(-lengths // cuda.GEOMETRY.chunk)).cumsum()
        self._partials_bytes = WORD * int(self._end_chunks[-1]) * schedule.partials

    def launches(self, passes: Iterable[tuple[int, Pass[Constants]]]) -> list[Launch]:
        """List the tasks of a pass, given its form for the task at each position."""
        positions: dict[int, tuple[Pass[Constants], list[int]]] = {}
        for position, work in passes:
            positions.setdefault(id(work), (work, []))[1].append(position)
        launches = []
        offsets = self._offsets.tolist()
        for work, members in positions.values():
            listing = WORD * (self._listings_word + len(self._listings))
            blocks = 0
            for position in members:
                blocks += cuda.block_count(work, self._bindings[position].descriptor)
                self._listings += blocks, offsets[position]
            if blocks:
                launches.append(Launch(cuda.kernel_of(work), blocks, listing, len(members)))
        return launches

    @property
    def size(self) -> int:
        """The bytes that are sent."""
        return WORD * (self._listings_word + len(self._listings))

    @property
    def device_size(self) -> int:
        """The bytes that it takes on the GPU."""
        return self.size + self._partials_bytes

    def entry_offset(self, position: int) -> int:
        """Return where an entry of the schedule is in the block, in bytes."""
        return WORD * _JOB_WORDS + position * ENTRY_BYTES

    def descriptor_offset(self, position: int) -> int:
        """Return where the descriptor of a task is in the block, in bytes."""
        return int(self._offsets[position])

    def write(self, job_address: int, upload: Upload) -> None:
        """Fill in the host's side of an upload, from the job and its descriptors as they are."""
        if self._listing_words is None:
            self._listing_words = np.array(self._listings, np.int64)
        words = upload.host[: self.size].view(np.int64)
        words[_JOB_WORDS : self._tasks_word] = self._schedule
        words[self._listings_word :] = self._listing_words
        _copy_job(
            job_address,
            devices.address(upload.host),
            devices.address(upload.device),
            WORD * self._tasks_word,
            devices.address(self._offsets),
            devices.address(self._end_chunks),
            self.size,
        )


@scalar
def _copy_words(source: int, target: int, count: int) -> None:
    for word in range(count):
        store(target, word, load(source, word, np.int64))


@kernel(_nrt=False)
def _copy_job(
    source: int, host: int, device: int, tasks: int, offsets: int, end_chunks: int, partials: int
) -> None:
    """Copy a job and its descriptors to ``host``, with their addresses on ``device``."""
    job, copy = job_at(source, 0), job_at(host, 0)
    _copy_words(source, host, _JOB_WORDS)
    copy.tasks = device + tasks
    copy.partials = device + partials
    first_chunk = 0
    for position in range(job.count):
        address = load(job.tasks, position, np.int64)
        offset = load(offsets, position, np.int64)
        _copy_words(address, host + offset, descriptor_at(address, 0).size)
        store(host + tasks, position, np.int64(device + offset))
        descriptor = descriptor_at(host + offset, 0)
        descriptor.first_chunk = first_chunk
        descriptor.end_chunk = first_chunk = load(end_chunks, position, np.int64)
