"""Programs for test_trainer_samplers.py. Run as ``trainers.py FOLDER``, it is one of two ranks."""

import copy
import json
import sys
from pathlib import Path

import accelerate
import lightning
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import oarlock as ol

N = 22  # the last batch is not full
BATCH = 4
EPOCHS = 3
ITEMS = range(N)

SAMPLERS = {
    "sequence": lambda: ol.io.SequenceSampler(ITEMS),
    "random": lambda: ol.io.RandomSampler(ITEMS, generator=0),
    "subset": lambda: ol.io.SubsetRandomSampler(range(2, 18), generator=0),
    "weighted": lambda: ol.io.WeightedRandomSampler(range(N), 18, False, generator=0),
}
FORMS = {
    "sampler": lambda sampler: {"sampler": sampler, "batch_size": BATCH},
    "batches": lambda sampler: {"batch_sampler": ol.io.BatchSampler(None, sampler, False, BATCH)},
    "distributed": lambda sampler: {"batch_sampler": ol.io.DistributedBatchSampler(sampler, BATCH)},
}


def load(kind, form, loader=DataLoader, **options):
    return loader(ITEMS, **FORMS[form](SAMPLERS[kind]()), **options)


def orders(kind):
    """Return the epochs that a sampler gives outside any loader."""
    sampler = SAMPLERS[kind]()
    return [list(sampler) for _ in range(EPOCHS)]


def read(loader):
    return [index for batch in loader for index in batch.tolist()]


def read_epochs(loader):
    return [read(loader) for _ in range(EPOCHS)]


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = [[] for _ in range(EPOCHS)]

    def training_step(self, batch):
        self.seen[self.current_epoch] += batch.tolist()
        return self.weight * 1

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class Saver(lightning.Callback):
    """Save a checkpoint after each batch and after each epoch."""

    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        trainer.save_checkpoint(self.folder / f"epoch{trainer.current_epoch}-batch{index}")

    def on_train_epoch_end(self, trainer, model):
        trainer.save_checkpoint(self.folder / f"epoch{trainer.current_epoch}")


def trainer(**options):
    quiet = ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"]
    options = dict.fromkeys(quiet, False) | options
    return lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, **options)


def fit(loader, checkpoint=None, **options):
    model = Recorder()
    trainer(**options).fit(model, loader, ckpt_path=checkpoint)
    return model.seen


def outcome(program, *arguments):
    """Return the epochs that a program reads, or the message with which it is refused."""
    try:
        return program(*arguments)
    except (TypeError, ValueError) as error:
        return str(error)
    except RuntimeError as error:  # Lightning's teardown fails after an error in its first iterator
        return str(error.__context__)


def resume_lightning(form, checkpoint, folder, ranks):
    """Return a run's epochs, and those after the first of one that resumes."""

    def run(*path, **options):
        loader = load("random", form, StatefulDataLoader, num_workers=1)
        return fit(loader, *path, **ranks, **options, use_distributed_sampler=form == "sampler")

    whole = run(callbacks=Saver(Path(folder)))
    return whole, run(Path(folder, checkpoint))[1:]


def resume_accelerate(form):
    """Return a run's epochs, and those of one that resumes a batch into the second."""

    def build():
        loader = load("random", form)
        return accelerate.data_loader.prepare_data_loader(loader, use_stateful_dataloader=True)

    loader = build()
    read(loader)
    states = [copy.deepcopy(loader.state_dict()) for _ in loader]
    resumed = build()
    resumed.load_state_dict(states[0])
    resumed.set_epoch(1)
    return read_epochs(build()), [read(resumed), read(resumed)]


def main(folder):
    accelerator = accelerate.Accelerator(cpu=True)
    ranks = {"devices": 2, "strategy": "ddp"}
    fabric = lightning.Fabric(accelerator="cpu", **ranks)
    fabric.launch()

    def dispatch_length(loader):
        options = {"put_on_device": True, "dispatch_batches": True}
        return len(accelerate.data_loader.prepare_data_loader(loader, **options))

    def skip(loader):
        loader = accelerator.prepare(loader)
        loader.set_epoch(1)
        return read(accelerator.skip_first_batches(loader, 1))

    programs = {
        "accelerate": lambda loader: read_epochs(accelerator.prepare(loader)),
        "Trainer": lambda loader: fit(loader, **ranks),
        "Fabric": lambda loader: read_epochs(fabric.setup_dataloaders(loader)),
    }
    cured = {
        "accelerate": read_epochs,
        "Trainer": lambda loader: fit(loader, **ranks, use_distributed_sampler=False),
        "Fabric": lambda loader: read_epochs(
            fabric.setup_dataloaders(loader, use_distributed_sampler=False)
        ),
    }
    results = {}
    for name, program in programs.items():
        for kind in SAMPLERS:
            results[f"{name} {kind} cured"] = cured[name](load(kind, "distributed"))
            for form in FORMS:
                results[f"{name} {kind} {form}"] = outcome(program, load(kind, form))
        unseeded = DataLoader(ITEMS, BATCH, sampler=ol.io.RandomSampler(ITEMS))
        results[f"{name} unseeded"] = outcome(program, unseeded)
    for name in "Trainer", "Fabric":
        whole = DataLoader(ITEMS, None, sampler=ol.io.DistributedBatchSampler(ITEMS, BATCH))
        results[f"{name} whole batches"] = outcome(programs[name], whole)
    for form in "sampler", "batches":
        results[f"skip {form}"] = skip(load("random", form))
        results[f"resume accelerate {form}"] = resume_accelerate(form)
    results["resume Trainer"] = resume_lightning("distributed", "epoch1-batch0", folder, ranks)
    for name, checkpoint in ("within", "epoch1-batch0"), ("between", "epoch0"):
        results[f"wrapper {name}"] = outcome(resume_lightning, "sampler", checkpoint, folder, ranks)
    results["dispatch"] = outcome(dispatch_length, load("random", "distributed"))
    Path(folder, f"rank{accelerator.process_index}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
