"""Epochs, states and copies."""

import copy
import itertools
import json
import pickle

import pytest

import oarlock as ol
from oarlock.io import BatchSampler, DistributedBatchSampler, RandomSampler
from tests.processes import python

from . import reference, training
from .test_batches import Own, flat
from .test_samplers import RANDOM

KINDS = RANDOM | {
    "sequence": lambda n: ol.io.SequenceSampler(range(n)),
    "listed": lambda n: BatchSampler(sampler=list(range(n, 0, -1)), batch_size=4),
    "drop last": lambda n: BatchSampler(range(n), None, True, 4, True),
    "rank": lambda n: DistributedBatchSampler(range(n), 2, 3, 2, True),
    "rank, in order": lambda n: DistributedBatchSampler(range(n), 2, 4, 3),
    "rank, no padding": lambda n: DistributedBatchSampler(range(n), 2, 4, 3, True, pad=False),
}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def take(iterable, count):
    return list(itertools.islice(iterable, count))


@each_kind
@pytest.mark.parametrize("n", [17, 20_001])
def test_a_state_or_a_copy_continues_from_any_point(make, n):
    length = len(make(n))
    for done in range(length + 1) if n < 100 else [length // 9, length - 1]:
        sampler, loaded = make(n), make(n)
        list(sampler)
        running = iter(sampler)
        take(running, done)
        loaded.set_state_dict(json.loads(json.dumps(sampler.state_dict())))
        copies = [loaded, pickle.loads(pickle.dumps(sampler)), copy.deepcopy(sampler)]
        expected = [list(running), list(sampler)]
        assert len(expected[0]) == length - done
        for other in copies:
            assert [list(other), list(other)] == expected


@each_kind
@pytest.mark.parametrize("ahead", [1, 99])
def test_a_caller_that_reads_ahead_names_what_it_has_used(make, ahead):
    sampler = make(30)
    start = sampler.state_dict(consumed=0)
    epoch = list(sampler)
    sampler.set_state_dict(start)
    for done in 0, 1, 2:  # each pass is itself a resumed one
        assert take(sampler, 1 + ahead) == epoch[done : done + 1 + ahead]
        sampler.set_state_dict(sampler.state_dict(consumed=1))
    rest = list(sampler)
    sampler.set_state_dict(sampler.state_dict(consumed=len(rest)))
    assert (rest, list(sampler)) == (epoch[3:], [])
    with pytest.raises(ValueError, match="consumed must be at most 0"):
        sampler.state_dict(consumed=1)


def test_each_pass_that_starts_is_an_epoch():
    sampler = RandomSampler(range(20), generator=0)
    orders = [reference.order(20, 0, epoch) for epoch in range(4)]
    iter(sampler)
    assert take(sampler, 3) == orders[0][:3]
    assert list(zip(sampler, sampler, strict=True)) == list(zip(*orders[1:3], strict=True))
    assert sampler.state_dict().items() > {"seed": 0, "epoch": 3, "position": 0}.items()


def test_set_epoch_keeps_a_loaded_position_in_that_epoch_alone():
    sampler = RandomSampler(range(20))
    for epoch, start in (2, 5), (3, 0):
        sampler.set_state_dict({"seed": 0, "epoch": 2, "position": 5})
        sampler.set_epoch(epoch)
        assert list(sampler) == reference.order(20, 0, epoch)[start:]


def test_the_latest_of_seed_and_load_wins():
    sampler, state = RandomSampler(range(20)), {"seed": 0, "epoch": 2, "position": 5}
    ol.seed(1)
    sampler.set_state_dict(state)
    assert sampler.state_dict().items() > state.items()
    ol.seed(1)
    assert len(list(sampler)) == 20


def test_a_job_resumes_on_other_ranks_with_another_batch_size():
    before = [DistributedBatchSampler(range(60), 3, 4, rank, True) for rank in range(4)]
    seen = flat(flat(take(rank, 2) for rank in before))
    for rank in range(3):
        after = DistributedBatchSampler(range(60), 5, 3, rank, True)
        after.set_state_dict(before[0].state_dict())
        seen += flat(after)
    assert sorted(seen) == list(range(60))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"seed": 1, "position": 0}, "keys"),
        ({"seed": 1, "epoch": -1, "position": 0}, "epoch"),
        ({"seed": 1, "epoch": 1, "position": 6}, "other data"),
    ],
)
def test_a_bad_state_changes_nothing(state, message):
    sampler = RandomSampler(range(5), generator=0)
    with pytest.raises(ValueError, match=message):
        sampler.set_state_dict(state)
    assert sampler.state_dict() == RandomSampler(range(5), generator=0).state_dict()


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize("size", ["5", None, 2.5, -1])
def test_a_bad_size_is_named_and_changes_nothing(size, position):
    sampler = RandomSampler(range(5), generator=0)
    before = sampler.state_dict()
    with pytest.raises((TypeError, ValueError), match=r"state_dict\['size'\] must be"):
        sampler.set_state_dict(before | {"size": size, "position": position, "epoch": 1})
    assert sampler.state_dict() == before


def test_a_users_sampler_keeps_its_own_state_or_has_none():
    class Counting(ol.io.Sampler):
        given = 0

        def __iter__(self):
            while True:
                self.given += 1
                yield self.given

        def state_dict(self):
            return {"given": self.given}

        def set_state_dict(self, state):
            self.given = state["given"]

    first, second = (BatchSampler(sampler=Counting(), batch_size=2) for _ in range(2))
    take(first, 2)
    second.set_state_dict(first.state_dict())
    assert take(second, 1) == [[5, 6]]
    with pytest.raises(TypeError, match="Own, which has no state_dict"):
        BatchSampler(sampler=Own()).state_dict()


def test_a_run_stopped_at_any_batch_ends_with_the_same_bits_in_a_new_process(tmp_path):
    states = list(training.run())
    paths = [tmp_path / f"{step}.safetensors" for step in range(len(states))]
    for state, path in zip(states, paths, strict=True):
        ol.save(state, path)
    ends = python(training.__file__, *paths).split()
    assert len({state["w"].tobytes() for state in states}) == 13  # the start, and 12 batches
    assert ends == [states[-1]["w"].tobytes().hex()] * len(states)
