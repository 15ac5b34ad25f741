"""Samplers inside PyTorch's and Paddle's data loaders, and beside Paddle's own."""

import itertools

import numpy as np
import paddle
import pytest
import torch

import oarlock as ol
from tests.io import reference

# Both loaders fork their workers from a process that has threads, and Python says so.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

N = 3000  # enough for the compiled shuffle


class Items(ol.io.Dataset):
    def __getitem__(self, index):
        return np.array(index)

    def __len__(self):
        return N


def torch_loader(batches, workers, persistent):
    return torch.utils.data.DataLoader(
        Items(), batch_sampler=batches, num_workers=workers, persistent_workers=persistent
    )


def paddle_loader(batches, workers, persistent):
    return paddle.io.DataLoader(
        Items(), batch_sampler=batches, num_workers=workers, persistent_workers=persistent
    )


def read(loader):
    return [index for batch in loader for index in batch.tolist()]


each_loader = pytest.mark.parametrize("load", [torch_loader, paddle_loader])
each_mode = pytest.mark.parametrize("mode", [(0, False), (2, False), (2, True)], ids=str)
each_sampler = pytest.mark.parametrize(
    "make",
    [
        lambda: ol.io.BatchSampler(Items(), shuffle=True, batch_size=256, generator=0),
        lambda: ol.io.DistributedBatchSampler(Items(), 256, 1, 0, shuffle=True),
    ],
    ids=["single", "distributed"],
)


@each_loader
@each_mode
@each_sampler
def test_each_pass_of_a_loader_is_the_next_epoch(load, mode, make):
    loader = load(make(), *mode)
    assert len(loader) == 12
    for epoch in range(3):
        assert read(loader) == reference.order(N, 0, epoch)


@each_loader
@each_sampler
@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_that_prefetches_resumes_where_its_reader_stopped(load, make, workers):
    batches, resumed = make(), make()
    running = iter(load(batches, workers, False))
    seen = read(itertools.islice(running, 3))
    resumed.set_state_dict(batches.state_dict(consumed=3))
    read(running)
    loader = load(resumed, workers, False)
    assert seen + read(loader) == reference.order(N, 0, 0)
    assert read(loader) == reference.order(N, 0, 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_torch_batches_our_indices(workers):
    sampler = ol.io.RandomSampler(Items(), generator=0)
    loader = torch.utils.data.DataLoader(Items(), 256, sampler=sampler, num_workers=workers)
    for epoch in range(2):
        assert read(loader) == reference.order(N, 0, epoch)


@pytest.mark.parametrize("peer", [torch.utils.data, paddle.io])
def test_samplers_and_batch_samplers_mix(peer):
    options = {"batch_size": 2, "drop_last": False}
    theirs = peer.SubsetRandomSampler([7])
    assert list(ol.io.BatchSampler(sampler=theirs, **options)) == [[7]]
    assert list(peer.BatchSampler(sampler=ol.io.SubsetRandomSampler([7]), **options)) == [[7]]


@pytest.mark.parametrize("tensor", [torch.tensor, paddle.to_tensor])
def test_their_tensors_serve_as_indices_masks_and_weights(tensor):
    for indices in tensor([1, 2]), tensor([False, True, True]), list(tensor([1, 2])):
        assert sorted(ol.io.SubsetRandomSampler(indices)) == [1, 2]
    weights = tensor([0.0, 3.0])
    halves = weights.bfloat16() if tensor is torch.tensor else weights.astype("bfloat16")
    for form in weights, halves, weights.clone().requires_grad_():
        assert list(ol.io.WeightedRandomSampler(form, 2)) == [1, 1]


def test_unshuffled_ranks_get_paddles_batches():
    for n, size, ranks, drop_last in itertools.product([1, 7, 24], [1, 4], [2, 3], [False, True]):
        for rank in range(ranks):
            arguments = range(n), size, ranks, rank, False, drop_last
            theirs = paddle.io.DistributedBatchSampler(*arguments)
            assert list(ol.io.DistributedBatchSampler(*arguments)) == list(theirs)
