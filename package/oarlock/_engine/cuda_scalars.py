"""The kernel that executes a rule's entries of `scalars` on a GPU."""

import functools
from collections.abc import Callable

from oarlock._engine import scalars
from oarlock._engine.rule import Rule
from oarlock._engine.scalars import entry_at, job_at, member
from oarlock._engine.schedule import FOLD, GUARD, TOTAL
from oarlock._kernels.passes.cuda import across_block, barrier, block_kernel
from oarlock._kernels.passes.description import Team
from oarlock._runtime.compiler import scalar


@functools.cache
def kernel_of(rule: Rule) -> Callable[[int, int, int], None]:
    """Return a kernel that executes an entry that combines, and then one for coefficients.

    It takes their addresses, of which either may be 0. `FOLD` takes a block for each task, and
    anything else takes one block.
    """
    fold = scalars.folder(across_block)
    total = scalars.totaller(across_block)
    guard = scalars.guard_of(across_block)
    write_constants = scalars.coefficients_of(rule)

    @scalar
    def run(job_address: int, combining: int, coefficients: int, block: int, team: Team) -> None:
        thread, threads, _ = team
        job = job_at(job_address, 0)
        if job.skipped:
            return
        first, end = thread, job.count
        if combining:
            entry = entry_at(combining, 0)
            if entry.operation == FOLD:
                first, end = block + thread, block + 1  # for its first thread alone
                address = member(job, entry, block)
                if address:
                    fold(address, job, entry, team)
            elif entry.operation == TOTAL:
                total(job, entry, team)
            elif entry.operation == GUARD:
                guard(job, team)
            barrier()
        if coefficients and not job.skipped:
            entry = entry_at(coefficients, 0)
            for position in range(first, end, threads):
                address = member(job, entry, position)
                if address:
                    write_constants(address, job, entry, 0)

    return block_kernel(run)
