"""Two ranks on this machine, which talk through shared memory or the loopback interface."""

import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from tests.peers import ranks
from tests.processes import environment

PROGRAMS = Path(sys.executable).parent


def launched(folder, engine, *launcher):
    variables = environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    command = [*launcher, ranks.__file__, engine, folder]
    subprocess.run(command, env=variables, check=True, timeout=240)
    return [ol.load(folder / f"rank{rank}") for rank in range(2)]


@pytest.fixture(scope="module")
def mpi(tmp_path_factory):
    launcher = PROGRAMS / "mpiexec", "-hosts", "127.0.0.1", "-n", "2", sys.executable
    return launched(tmp_path_factory.mktemp("mpi"), "mpi", *launcher)


def assert_as_one_process(results, train):
    alone = train(0, slice(None), together=False)
    for expected, first, second in zip(alone, *(each["weights"] for each in results), strict=True):
        np.testing.assert_array_equal(first, second)
        tolerance = ranks.STEPS * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(first, expected, rtol=tolerance, atol=tolerance)


def test_two_mpi_ranks_with_unequal_batches_end_as_one_process(mpi):
    assert_as_one_process(mpi, ranks.train_oarlock)


def test_two_torchrun_ranks_end_as_one_process(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = PROGRAMS / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    results = launched(tmp_path, "torch", *launcher, f"--master-port={port}")
    assert_as_one_process(results, ranks.train_torch)


def test_a_broadcast_writes_in_place_whatever_the_type_and_layout(mpi):
    for rank, result in enumerate(mpi):
        assert result["base"].tolist() == [[2, rank + 1] * 3] * 4
        assert all((array == 1).all() for array in result["others"])


def test_gradients_may_be_missing_sparse_or_near_overflow(mpi):
    expected = {"dense": [1.5] * 3, "one rank": [1] * 3, "sparse": [1, 1, 2]}
    expected["mixed"] = [0.5, 1.5, 1.5]
    for rank, result in enumerate(mpi):
        means = result["means"]
        for name, column in expected.items():
            assert means[name].T.tolist() == [column] * 7, name
        assert means["no rank"] is None
        assert means["half"].tolist() == [60000] * 2
        assert (result["gradient"] == rank + 1).all()
        assert (result["empty batch"] == 3).all()


def test_a_fault_on_one_rank_is_raised_on_all(mpi):
    for errors in (result["errors"] for result in mpi):
        assert errors["shapes"].startswith("ValueError: rank 1 differs from rank 0")
        assert errors["calls"].startswith("ValueError: rank 1 differs from rank 0")
        assert "has shape [5], which does not fit" in errors["gradient"]
        assert "weight is 0 on every rank" in errors["weights"]
    assert mpi[0]["errors"]["gradient"].startswith("RuntimeError: rank 1 failed with ValueError")
