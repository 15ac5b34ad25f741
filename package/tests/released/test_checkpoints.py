"""Checkpoints that version 0.1.0 wrote load with no warning, and their runs go on as they did."""

import functools
import pickle

import pytest

import oarlock as ol
from tests.optimizer.common import assert_identical
from tests.released import runs


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_run_continues(name):
    runs.assert_continues(*runs.resumed(name, runs.RUNS[name]))


def test_muons_kernel_continues_under_adamw_if_asked_to():
    def make():
        run = runs.KERNEL["Muon kernel"]()
        run.owner = ol.optimizer.Muon(run.scheduler, run.weights, orthogonalize=False)
        return run

    runs.assert_continues(*runs.resumed("Muon kernel", make))


def test_muons_kernel_otherwise_keeps_its_first_moment_and_says_so():
    resume = functools.partial(runs.resumed, "Muon kernel", runs.KERNEL["Muon kernel"])
    with pytest.warns(UserWarning, match="orthogonalize=False"):
        run, _ = resume()
    saved = ol.load(runs.FOLDER / "0.1.0.safetensors")["Muon kernel"]["state"]["state"]["w"]
    assert_identical(run.owner.state_dict()["state"]["w"], {"step": 3, "moment": saved["moment1"]})


@pytest.mark.parametrize("name", runs.PICKLED)
def test_a_pickled_sampler_continues(name):
    saved = ol.load(runs.FOLDER / "0.1.0.safetensors")[f"pickled {name}"]
    sampler = pickle.loads(saved["pickle"].tobytes())
    sampler.set_state_dict(sampler.state_dict())
    assert [list(sampler), list(sampler)] == saved["later"]
