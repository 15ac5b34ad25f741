"""Which of a job's processes this one is, as its launcher says."""

import os
import sys

# A launcher that runs inside another's job comes before it. SLURM_NTASKS is left out because a
# batch script has it too, though it is a single process.
_LAUNCHERS = [
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


def _variable(name: str) -> int | None:
    try:
        return int(os.environ[name]) if name in os.environ else None
    except ValueError:
        found = {name: os.environ[name]}
        raise ValueError(f"the launcher's variables must be integers: {found}") from None


def _rank_from_node() -> int | None:
    """Work out the rank from what Lightning's launcher sets in place of ``RANK``."""
    local, node, per_node = map(_variable, ("LOCAL_RANK", "NODE_RANK", "LOCAL_WORLD_SIZE"))
    if local is None or node is None or (node and per_node is None):
        return None
    return node * (per_node or 0) + local


def launched_as() -> tuple[int | None, int | None]:
    """Return this process's rank and the number of ranks, with None for one that is not known."""
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized() and group.get_world_size() > 1:
        return group.get_rank(), group.get_world_size()
    partial = None
    for rank_name, size_name in _LAUNCHERS:
        rank, size = _variable(rank_name), _variable(size_name)
        if rank is None and size_name == "WORLD_SIZE":
            rank = _rank_from_node()
        if rank is not None and size is not None:
            # A whole pair does not do if it counts other processes than an inner launcher's.
            return partial if partial and partial[1] not in (None, size) else (rank, size)
        if partial is None and (rank or (size or 1) > 1):
            partial = rank, size
    return partial or (0, 1)
