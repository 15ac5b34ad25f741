"""What accelerate, Lightning or torchdata is doing to a sampler.

They wrap, rebuild and reset a sampler without telling it, and have no hook for it to answer. So
the call stack is read: a few times an epoch at most, and only if one of them has been imported.
"""

import sys
from collections.abc import Iterator
from types import FrameType

_PACKAGES = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "torchdata")

#: How to do without Lightning's copy of a batch sampler, which keeps nothing of its order.
REBUILD_ADVICE = (
    "If Lightning made this call, its copy of your batch sampler would lose your order: use "
    "DistributedBatchSampler and pass use_distributed_sampler=False, or give the DataLoader "
    "sampler= and batch_size=, which Trainer.predict always needs"
)


def _frames() -> Iterator[FrameType]:
    """Yield the trainers' calls that are in progress."""
    if not any(map(sys.modules.__contains__, _PACKAGES)):
        return
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package, _, _ = frame.f_globals.get("__name__", "").partition(".")
        if package in _PACKAGES:
            yield frame
        frame = frame.f_back


def _is_running(*functions: str) -> bool:
    return any(frame.f_code.co_qualname in functions for frame in _frames())


def _callers(class_name: str) -> Iterator[FrameType]:
    return (frame for frame in _frames() if frame.f_code.co_qualname.startswith(f"{class_name}."))


def _accelerate_shards() -> bool:
    return any(frame.f_locals["self"].num_processes > 1 for frame in _callers("BatchSamplerShard"))


def _accelerate_dispatches() -> bool:
    frames = _callers("DataLoaderDispatcher")
    return any(frame.f_locals["self"].state.num_processes > 1 for frame in frames)


def _lightning_shards() -> bool:
    return any(_callers("_DatasetSamplerWrapper"))


def is_sharding() -> bool:
    """Say whether a trainer reads the whole order on each rank, to keep that rank's part."""
    return _accelerate_shards() or _lightning_shards()


def refuse_second_sharding() -> None:
    """Refuse a trainer that would share out one rank's batches among all ranks."""
    if _accelerate_shards() or _accelerate_dispatches():
        raise ValueError(
            "accelerate would share out this rank's batches again, and lose the rest; give it a "
            "BatchSampler with a generator in place of DistributedBatchSampler, or leave this "
            "loader out of prepare()"
        )
    if _lightning_shards():
        raise ValueError(
            "Lightning would share out this rank's batches again, and lose the rest; pass "
            "use_distributed_sampler=False"
        )


def refuse_replay() -> None:
    """Refuse to resume within an epoch by skipping indices of an order that Lightning lost."""
    if not _lightning_shards():
        return
    for frame in _callers("_BatchSamplerIterator"):  # torchdata's
        if frame.f_code.co_name != "load_state_dict":
            continue
        batches = frame.f_locals["self"]
        left = len(batches.sampler) - batches.samples_yielded
        least = batches.batch_size if batches.drop_last else 1
        if batches.samples_yielded and left >= least:
            raise ValueError(
                "Lightning's distributed sampler saves no order, so resuming within an epoch would "
                "repeat some items and lose others; resume from an epoch's end, or train with "
                "DistributedBatchSampler and use_distributed_sampler=False"
            )


def is_setting_epoch() -> bool:
    """Say whether a trainer calls ``set_epoch``, as it does on anything that has the method."""
    return _is_running("DataLoaderShard.set_epoch", "_set_sampler_epoch")


def is_counting_passes() -> bool:
    """Say whether a trainer's loader begins a pass, which it numbers from 0 in each process."""
    return _is_running(
        "DataLoaderShard.__iter__", "DataLoaderDispatcher.__iter__", "_FabricDataLoader.__iter__"
    )


def starting_epoch() -> int | None:
    """Return Lightning's epoch while it makes its first iterator, which is before ``set_epoch``."""
    for frame in _frames():
        if frame.f_code.co_qualname == "_FitLoop.setup_data":
            return int(frame.f_locals["self"].epoch_progress.current.processed)
    return None
