"""No item is repeated or lost, however a program drives, launches or resumes its samplers."""

import copy
import itertools
import pickle

import numpy as np
import pytest

import oarlock as ol
from oarlock.io import (
    BatchSampler,
    DistributedBatchSampler,
    RandomSampler,
    SequenceSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from . import reference


def flat(batches):
    return [index for batch in batches for index in batch]


def take(iterable, count):
    return list(itertools.islice(iterable, count))


def midway(sampler):
    take(sampler, 2)
    return sampler.state_dict()


WEIGHTS = np.arange(1.0, 13)
OTHER_DATA = {
    "length": lambda other: RandomSampler(range(12 + 2 * other)),
    "length, in order": lambda other: SequenceSampler(range(12 + 2 * other)),
    "length, same draws": lambda other: RandomSampler(range(12 + other), num_samples=8),
    "replacement": lambda other: RandomSampler(range(12), replacement=other),
    "indices": lambda other: SubsetRandomSampler([3, 1, 4, 9, 5 + other]),
    "range": lambda other: SubsetRandomSampler(range(other, 12 + other)),
    "weights": lambda other: WeightedRandomSampler(WEIGHTS ** (1 + other), 8),
    "draws": lambda other: WeightedRandomSampler(WEIGHTS, 8, replacement=other),
    "list": lambda other: BatchSampler(sampler=[0, 1, 2, 3, 4][:: 1 - 2 * other]),
    "batches": lambda other: BatchSampler(range(12 + 2 * other), shuffle=True, batch_size=2),
    "ranks": lambda other: DistributedBatchSampler(range(12 + 2 * other), 2, 2, 0, True),
}


@pytest.mark.parametrize("make", OTHER_DATA.values(), ids=OTHER_DATA)
def test_a_position_within_an_epoch_is_refused_for_other_data(make):
    state, other = midway(make(False)), make(True)
    before = other.state_dict()
    with pytest.raises(ValueError, match="other data"):
        other.set_state_dict(state)
    assert other.state_dict() == before
    make(False).set_state_dict(state)


@pytest.mark.parametrize("make", OTHER_DATA.values(), ids=OTHER_DATA)
@pytest.mark.parametrize("ended", [True, False], ids=["after the pass", "at its last item"])
def test_between_epochs_the_data_may_change(make, ended):
    old, new = make(False), make(True)
    take(old, len(old) + ended)
    new.set_state_dict(old.state_dict())
    assert ended or not list(new)
    assert len(list(new)) == len(new)


def test_the_same_data_in_another_container_is_the_same_data():
    for first, second in [(range(2, 20, 3), [2, 5, 8, 11, 14, 17]), ([4, 1, 7], (4.0, 1.0, 7.0))]:
        SubsetRandomSampler(second).set_state_dict(midway(SubsetRandomSampler(first)))
    state = midway(WeightedRandomSampler(WEIGHTS, 8))
    resumed = WeightedRandomSampler((WEIGHTS / 4).astype(np.float32), 8)
    resumed.set_state_dict(state)
    assert len(list(resumed)) == 6


@pytest.mark.parametrize("resume", ["state", "pickle"])
def test_data_that_changes_after_the_load_is_refused_when_the_pass_starts(resume):
    running = RandomSampler(list(range(12)))
    state, sampler = midway(running), pickle.loads(pickle.dumps(running))
    if resume == "state":
        sampler.set_state_dict(state)
    sampler.data_source.append(12)
    with pytest.raises(ValueError, match="other data"):
        list(sampler)
    sampler.set_epoch(1)
    assert sorted(sampler) == list(range(13))


def test_a_state_describes_the_data_that_its_pass_began_with():
    sampler = SubsetRandomSampler([3, 1, 4, 9], generator=0)
    take(sampler, 2)
    sampler.indices = [5, 6, 8, 7]
    with pytest.raises(ValueError, match="other data"):
        SubsetRandomSampler([5, 6, 8, 7]).set_state_dict(sampler.state_dict())


def test_the_state_of_another_kind_is_refused():
    state = BatchSampler(range(6), shuffle=True).state_dict()
    for other in BatchSampler(range(6)), SubsetRandomSampler(range(6)):
        with pytest.raises(ValueError, match="saved by RandomSampler"):
            other.set_state_dict(state)


@pytest.mark.parametrize("size", [12, 13, 15, 17])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("pad", [False, True])
def test_counting_out_the_batches_ends_an_epoch_as_iterating_does(size, drop_last, pad):
    for rank in range(3):
        counted, plain = (
            DistributedBatchSampler(range(size), 2, 3, rank, True, drop_last, pad=pad) for _ in "ab"
        )
        for _ in range(3):
            pairs = zip(range(len(counted)), counted, strict=False)
            assert [batch for _, batch in pairs] == list(plain)


@pytest.mark.parametrize(("batches", "passes"), [(3, 1), (1, 2)])
def test_an_epoch_that_is_cut_short_and_begins_again_says_so(batches, passes):
    sampler = DistributedBatchSampler(range(20), 2, 2, 0, True)
    for _ in range(passes):
        take(sampler, batches)
    with pytest.warns(UserWarning, match="cut short.*set_epoch") as caught:
        next(iter(sampler))
    assert caught[0].filename == __file__


def test_it_is_silent_with_set_epoch_or_with_no_shuffle():
    shuffled, fixed = (DistributedBatchSampler(range(20), 2, 2, 0, on) for on in (True, False))
    for epoch in range(3):
        shuffled.set_epoch(epoch)
        assert take(shuffled, 3)[0] == reference.order(20, 0, epoch)[:2]
        assert take(fixed, 3)[0] == [0, 1]


SAMPLERS = {
    "weighted": lambda **seed: WeightedRandomSampler([0, 1, 5, 1, 0, 3], 24, **seed),
    "subset": lambda **seed: SubsetRandomSampler(range(100, 124), **seed),
}


@pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)
@pytest.mark.parametrize("own_seed", [False, True])
def test_the_ranks_share_out_a_samplers_draws(make, own_seed):
    ranks, whole = [], make(generator=7)
    for rank in range(2):
        ol.seed(rank)
        given, seed = (make(generator=7), 0) if own_seed else (make(), 7)
        ranks.append(DistributedBatchSampler(given, 4, 2, rank, seed=seed))
    for _ in range(2):
        assert flat(flat(zip(*ranks, strict=True))) == list(whole)


@pytest.mark.parametrize(
    ("sampler", "options", "message"),
    [
        (iter([1, 2]), {}, "one of Oarlock's samplers"),
        (RandomSampler(range(4)), {"shuffle": True}, "its own order"),
        (RandomSampler(range(4), generator=1), {"seed": 2}, "pass only one"),
    ],
)
def test_a_sampler_that_the_ranks_cannot_share_as_asked_is_refused(sampler, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DistributedBatchSampler(sampler, 2, 2, 0, **options)


def test_lightnings_first_process_takes_its_share_once_it_has_launched_the_others(launch):
    batches = DistributedBatchSampler(range(8), 2)
    launch("Lightning", 0, 2)
    assert (len(batches), list(batches)) == (2, [[0, 1], [4, 5]])


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": 2},
        {"WORLD_SIZE": 4, "LOCAL_RANK": 1},
        {"WORLD_SIZE": 4, "LOCAL_RANK": 1, "NODE_RANK": 1},
        {"WORLD_SIZE": 4, "SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2},
        {"RANK": 1},
        {"PADDLE_TRAINERS_NUM": 2},
        {"SLURM_PROCID": 3},
    ],
    ids=str,
)
def test_a_launcher_that_leaves_the_rank_unknown_is_refused(variables, launch, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(ValueError, match="pass num_replicas and rank"):
        DistributedBatchSampler(range(4), 1)
    assert list(DistributedBatchSampler(range(4), 1, 4, 3)) == [[3]]


def test_a_later_node_counts_the_processes_of_those_before(launch, monkeypatch):
    launch("Lightning", 1, 4)
    monkeypatch.setenv("NODE_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert list(DistributedBatchSampler(range(4), 1)) == [[3]]


def test_a_sampler_with_no_seed_at_all_warns_in_a_job_of_several_ranks(launch, monkeypatch):
    monkeypatch.setattr(ol.random, "_seeding", None)
    assert len(list(RandomSampler(range(4)))) == 4
    launch("torchrun", 1, 2)
    assert len(list(RandomSampler(range(4), generator=0))) == 4
    with pytest.warns(UserWarning, match="no seed"):
        list(RandomSampler(range(4)))


def test_a_copy_loads_into_itself():
    original = RandomSampler(range(6), generator=0)
    twin = copy.copy(original)
    twin.load_state_dict(midway(RandomSampler(range(6), generator=0)))
    assert (len(list(original)), len(list(twin))) == (6, 4)
