"""DTensor parameters on two gloo ranks, which talk through the loopback interface."""

import subprocess
import sys

import pytest
import torch

from tests.peers import sharded_ranks
from tests.processes import environment

RANKS = 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    """What each rank found, in one launch."""
    variables = environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    script = sys.executable, sharded_ranks.__file__
    processes = [
        subprocess.Popen([*script, str(rank), str(RANKS)], cwd=folder, env=variables)
        for rank in range(RANKS)
    ]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [torch.load(folder / f"rank{rank}") for rank in range(RANKS)]


def assert_near(actual, expected):
    """Allow a few roundings of float64 in each step, as sums are taken in another order."""
    tolerance = 16 * sharded_ranks.STEPS * torch.finfo(torch.float64).eps
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", sharded_ranks.PAIRS)
def test_the_ranks_end_as_one_process_and_exactly_as_each_other(ranks, name):
    (first, expected), (second, _) = (results[name] for results in ranks)
    assert_near(first, expected)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("name", [n for n in sharded_ranks.PAIRS if n.startswith(("skip", "hold"))])
def test_every_rank_warns_once_of_what_one_found(ranks, name):
    for results in ranks:
        (*_, warnings), _ = results[name]
        assert warnings == 1


def test_a_state_dict_shows_dtensors_as_torch_does_and_takes_no_step(ranks):
    for results in ranks:
        (placements, values), (expected_placements, expected) = results["state"]
        assert placements == expected_placements
        assert placements["0.weight", "exp_avg"] == "(Shard(dim=0),)"
        assert values["0.weight", "step"] == len(sharded_ranks.BEFORE)
        assert_near(values, expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.usefixtures("ranks")
def test_a_checkpoint_of_two_ranks_loads_in_one_process(folder):
    ours, model = sharded_ranks.OURS, sharded_ranks.new_model()
    path = sharded_ranks.checkpoint_path(folder, ours, ours)
    resumed = sharded_ranks.resume(ours, path, model, slice(None))
    assert_near(resumed, sharded_ranks.uninterrupted(sharded_ranks.THEIRS))


def test_only_a_reduction_makes_a_collective(ranks):
    for results in ranks:
        plain_adamw, clipped_lamb = results["collectives"]
        assert plain_adamw == [0] * sharded_ranks.STEPS
        assert clipped_lamb == [2] * sharded_ranks.STEPS


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("partial", "redistribute it to Shard or Replicate"),
        ("ragged", "is not cut as torch.chunk would cut it"),
        ("sparse", "cannot take a sparse gradient"),
        ("gradient", "a gradient is a DTensor but its parameter is not"),
        ("codes", "would cut the blocks of 8-bit state"),
        ("mpi", "each rank holds another part"),
        ("lbfgs", "LBFGS cannot update sharded parameters"),
    ],
)
def test_what_cannot_be_done_is_refused(ranks, name, message):
    for results in ranks:
        assert message in results["refusals"][name]
