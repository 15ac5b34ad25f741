"""Samplers under torchdata, accelerate and Lightning, on one rank and on two."""

import copy
import itertools
import json
import socket
import subprocess
import sys
from pathlib import Path

import accelerate
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import oarlock as ol
from tests.peers import trainers
from tests.peers.trainers import BATCH, EPOCHS, ITEMS, Saver, fit, load, orders, read, read_epochs
from tests.processes import environment

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork:DeprecationWarning",
    "ignore:.*set_vital",  # torchdata calls what PyTorch has deprecated
    "ignore:.*LeafSpec",  # and so does Lightning
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
)

each_kind = pytest.mark.parametrize("kind", trainers.SAMPLERS)
each_form = pytest.mark.parametrize("form", trainers.FORMS)
each_trainer = pytest.mark.parametrize("trainer", ["accelerate", "Trainer", "Fabric"])
with_and_without_workers = pytest.mark.parametrize("workers", [0, 1])


def prepare(loader, **options):
    config = accelerate.DataLoaderConfiguration(**options)
    return accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(loader)


def set_up(loader):
    return lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)


@each_form
@pytest.mark.parametrize(
    ("kind", "workers"), [*((kind, 0) for kind in trainers.SAMPLERS), ("random", 1)]
)
def test_a_stateful_loader_resumes_within_an_epoch_at_its_last_batch_and_after_it(
    kind, form, workers
):
    _, second, third = orders(kind)
    loader = load(kind, form, StatefulDataLoader, num_workers=workers)
    read(loader)
    states = [copy.deepcopy(loader.state_dict()) for _ in loader]
    cases = [
        (states[1], [second[2 * BATCH :], third]),
        (states[-1], [[], third]),
        (loader.state_dict(), [third]),
    ]
    for state, passes in cases:
        resumed = load(kind, form, StatefulDataLoader, num_workers=workers)
        resumed.load_state_dict(state)
        assert [read(resumed) for _ in passes] == passes


def test_a_stateful_loader_loads_a_state_that_has_only_the_samplers():
    loader, resumed = (load("random", "batches", StatefulDataLoader) for _ in range(2))
    seen = read(itertools.islice(loader, 2))
    resumed.load_state_dict(loader.state_dict() | {"_sampler_iter_state": None})
    assert seen + read(resumed) == orders("random")[0]


@each_kind
@each_form
def test_one_rank_reads_the_samplers_own_epochs(kind, form):
    assert read_epochs(prepare(load(kind, form))) == orders(kind)
    assert read_epochs(set_up(load(kind, form))) == orders(kind)
    assert fit(load(kind, form)) == orders(kind)


@each_form
def test_accelerate_skips_batches_of_the_epoch_that_was_set(form):
    loader = prepare(load("random", form))
    loader.set_epoch(2)
    assert read(accelerate.skip_first_batches(loader, 2)) == orders("random")[2][2 * BATCH :]


@each_form
@pytest.mark.parametrize("wrap", [prepare, set_up])
def test_a_loader_that_counts_passes_from_zero_keeps_a_loaded_state(wrap, form):
    _, second, third = orders("random")
    loader = load("random", form)
    loader.batch_sampler.sampler.set_state_dict({"seed": 0, "epoch": 1, "position": 8})
    loader = wrap(loader)
    assert read(itertools.islice(loader, 1)) == second[8:12]
    assert read(loader) == third


def test_an_epoch_that_the_user_sets_through_accelerate_overrides_a_loaded_state():
    loader = prepare(load("random", "batches"))
    loader.batch_sampler.set_state_dict({"seed": 0, "epoch": 2, "position": 8})
    loader.set_epoch(0)
    assert read_epochs(loader) == orders("random")


@each_form
@with_and_without_workers
def test_accelerates_stateful_loader_resumes(form, workers):
    loader, resumed = (
        prepare(load("random", form, num_workers=workers), use_stateful_dataloader=True)
        for _ in range(2)
    )
    for epoch in range(2):
        states = [copy.deepcopy(loader.state_dict()) for _ in loader]
        resumed.load_state_dict(states[3])
        resumed.set_epoch(epoch)
        rest, following = orders("random")[epoch : epoch + 2]
        assert [read(resumed), read(resumed)] == [rest[4 * BATCH :], following]


def test_trainers_take_batches_of_a_sampler_that_has_no_epochs():
    batches = ol.io.BatchSampler(sampler=torch.utils.data.SequentialSampler(ITEMS), batch_size=4)
    assert read(prepare(DataLoader(ITEMS, batch_sampler=batches))) == list(ITEMS)
    assert read(set_up(DataLoader(torch.tensor(ITEMS), None, sampler=batches))) == list(ITEMS)
    with pytest.raises(TypeError, match="has no set_epoch"):
        batches.set_epoch(1)


@each_form
@with_and_without_workers
def test_lightning_resumes_a_stateful_loader(form, workers, tmp_path):
    def build():
        return load("random", form, StatefulDataLoader, num_workers=workers)

    first, second, third = fit(build(), callbacks=Saver(tmp_path))
    assert [first, second, third] == orders("random")
    assert fit(build(), tmp_path / "epoch0-batch3") == [first[4 * BATCH :], second, third]
    assert fit(build(), tmp_path / "epoch1-batch3") == [[], second[4 * BATCH :], third]
    assert fit(build(), tmp_path / "epoch0-batch5") == [[], second, third]
    assert fit(build(), tmp_path / "epoch0") == [[], second, third]


@each_form
def test_lightnings_workers_begin_at_the_epoch_that_it_resumes(form, tmp_path):
    _, second, third = fit(load("random", form), callbacks=Saver(tmp_path))
    assert fit(load("random", form, num_workers=1), tmp_path / "epoch0") == [[], second, third]


@each_form
def test_the_state_counts_what_lightning_has_used_of_what_its_workers_read(form):
    loader = load("random", form, num_workers=1)
    positions = []

    def note(trainer, model, outputs, batch, index):
        if form == "sampler":
            state = loader.sampler.state_dict(consumed=min((index + 1) * BATCH, len(ITEMS)))
        else:
            state = loader.batch_sampler.state_dict(consumed=index + 1)
        positions.append(state["position"])

    fit(loader, callbacks=LambdaCallback(on_train_batch_end=note))
    assert positions == [4, 8, 12, 16, 20, 22] * EPOCHS


def test_lightning_resumes_after_an_epoch_whose_last_batch_was_dropped(tmp_path):
    def build():
        batches = ol.io.DistributedBatchSampler(ITEMS, BATCH, 2, 0, True, drop_last=True)
        return StatefulDataLoader(ITEMS, batch_sampler=batches, num_workers=1)

    _, second, third = fit(build(), callbacks=Saver(tmp_path))
    assert fit(build(), tmp_path / "epoch0-batch1") == [[], second, third]


def test_lightning_predicts_with_a_sampler_and_may_not_rebuild_a_batch_sampler():
    predictions = trainers.trainer().predict(trainers.Recorder(), load("subset", "sampler"))
    assert read(predictions) == orders("subset")[0]
    for form in "batches", "distributed":
        with pytest.raises(TypeError, match="sampler= and batch_size="):
            trainers.trainer().predict(trainers.Recorder(), load("subset", form))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Run every program in one job of two ranks, and return each rank's results by name."""
    folder = tmp_path_factory.mktemp("trainers")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = Path(sys.executable).with_name("torchrun")
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    variables = environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    command = [torchrun, *options, trainers.__file__, folder]
    subprocess.run(command, env=variables, check=True, timeout=240)
    first, second = (json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2))
    return {name: (first[name], second[name]) for name in first}


@each_kind
@pytest.mark.parametrize(
    ("trainer", "form"),
    [
        *itertools.product(["accelerate", "Trainer", "Fabric"], ["sampler", "cured"]),
        ("accelerate", "batches"),
    ],
)
def test_two_ranks_share_each_epoch(ranks, trainer, kind, form):
    first, second = ranks[f"{trainer} {kind} {form}"]
    for order, *shares in zip(orders(kind), first, second, strict=True):
        pads = trainer == "accelerate" and form != "cured"  # to a full step, from the epoch's head
        padding = order[: -len(order) % (2 * BATCH)] if pads else []
        assert sorted(shares[0] + shares[1]) == sorted(order + padding)
    if kind != "sequence":
        assert len(set(map(tuple, first))) == EPOCHS


@pytest.mark.parametrize("form", ["sampler", "batches"])
def test_two_ranks_skip_batches_of_the_epoch_that_was_set(ranks, form):
    whole = ranks[f"accelerate random {form}"]
    for skipped, epochs in zip(ranks[f"skip {form}"], whole, strict=True):
        assert skipped == epochs[1][BATCH:]


@pytest.mark.parametrize("program", ["Trainer", "accelerate sampler", "accelerate batches"])
def test_two_ranks_resume_within_an_epoch(ranks, program):
    for whole, resumed in ranks[f"resume {program}"]:
        assert resumed == [whole[1][BATCH:], whole[2]]


def test_lightnings_wrapper_resumes_between_epochs_but_not_within_one(ranks):
    (_, first), (_, second) = ranks["wrapper between"]
    for shares in zip(first, second, strict=True):
        assert sorted(shares[0] + shares[1]) == list(ITEMS)
    for message in ranks["wrapper within"]:
        assert "use_distributed_sampler=False" in message


@pytest.mark.parametrize("program", ["accelerate subset distributed", "dispatch"])
def test_accelerate_may_not_share_out_a_ranks_batches_again(ranks, program):
    for message in ranks[program]:
        assert "leave this loader out of prepare()" in message


@pytest.mark.parametrize("trainer", ["Trainer", "Fabric"])
@pytest.mark.parametrize("program", ["subset batches", "subset distributed", "whole batches"])
def test_lightning_may_not_replace_a_batch_sampler_or_share_it_out_again(ranks, trainer, program):
    for message in ranks[f"{trainer} {program}"]:
        assert "use_distributed_sampler=False" in message


@each_trainer
def test_ranks_may_not_share_out_an_order_that_has_no_seed(ranks, trainer):
    for message in ranks[f"{trainer} unseeded"]:
        assert "has no seed" in message
