"""Samplers: reproducible, resumable orders in which to read a dataset."""

from oarlock.io._base import Dataset, Sampler
from oarlock.io._batch import BatchSampler
from oarlock.io._distributed import DistributedBatchSampler
from oarlock.io._samplers import (
    RandomSampler,
    SequenceSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

__all__ = [
    "BatchSampler",
    "Dataset",
    "DistributedBatchSampler",
    "RandomSampler",
    "Sampler",
    "SequenceSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
]
