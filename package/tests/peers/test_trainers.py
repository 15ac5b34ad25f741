"""Runs under Hugging Face's Trainer, accelerate, Lightning and Fabric, beside those of torch's."""

import os
from unittest import mock

import accelerate
import lightning
import peft
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.optim.lr_scheduler import OneCycleLR

import oarlock as ol
import oarlock.torch
from oarlock.interop import TorchOptimizer
from tests.peers.test_torch_optimizer import TOLERANCE, mlp

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec.*is deprecated"),
]


class WrappedAdamW(TorchOptimizer):
    """Takes the arguments with which a trainer calls an optimizer's class."""

    def __init__(self, params, lr, **options):
        first, *rest = [{"params": params}] if iter(params) is params else params
        super().__init__(ol.optimizer.AdamW(lr, parameters=[first], **options))
        for group in rest:
            self.add_param_group(group)


each_front = pytest.mark.parametrize("cls", [oarlock.torch.AdamW, WrappedAdamW])
each_direction = pytest.mark.parametrize(
    ("saver", "loader"),
    [
        pair
        for cls in (oarlock.torch.AdamW, WrappedAdamW)
        for pair in ((cls, cls), (torch.optim.AdamW, cls), (cls, torch.optim.AdamW))
    ],
)


@pytest.fixture(autouse=True)
def _leave_no_settings():
    """Trainers keep theirs in the environment, and in state that all their instances share."""
    with mock.patch.dict(os.environ):
        yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def language_model(*, lora=False):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=8,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    model = transformers.BertForMaskedLM(config)  # whose embedding and decoder are tied
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["query", "value"]))
    return model.double()


def hugging_face_run(cls, folder, *, by_class=True, lora=False, resume=None):
    model = language_model(lora=lora)
    tokens = torch.randint(16, (24, 6), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        warmup_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        weight_decay=0.1,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    if by_class:
        how = {"optimizer_cls_and_kwargs": (cls, {"lr": 0.01})}
    else:
        how = {"optimizers": (cls(model.parameters(), lr=0.01), None)}
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, **how)
    trainer.train(resume_from_checkpoint=resume)
    assert isinstance(trainer.optimizer.optimizer, cls)
    return model.state_dict()


@each_front
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("by_class", [False, True], ids=["instance", "class"])
def test_hugging_faces_trainer_gives_torchs_run(cls, by_class, lora, tmp_path):
    runs = [
        hugging_face_run(each, tmp_path, by_class=by_class, lora=lora)
        for each in (cls, torch.optim.AdamW)
    ]
    torch.testing.assert_close(*runs)


@each_direction
def test_hugging_faces_trainer_resumes_a_checkpoint(saver, loader, tmp_path):
    whole = hugging_face_run(saver, tmp_path / "whole")
    checkpoint = str(tmp_path / "whole" / "checkpoint-2")
    resumed = hugging_face_run(loader, tmp_path / "resumed", resume=checkpoint)
    torch.testing.assert_close(resumed, whole)


def batches(dtype=torch.float64):
    inputs = torch.randn(16, 4, dtype=dtype, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.DataLoader(inputs, batch_size=4)


def loss_on(model, batch):
    return (model(batch).double() - 1).square().mean()


def accelerated_run(cls, *, save=None, load=None):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = mlp()
    optimizer = cls(model.parameters(), lr=0.01)
    scheduler = OneCycleLR(optimizer, 0.1, total_steps=9)
    model, optimizer, scheduler, loader = accelerator.prepare(
        model, optimizer, scheduler, batches()
    )
    if load:
        accelerator.load_state(load)
    for epoch in range(1 if load else 0, 2):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_on(model, batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        if save and epoch == 0:
            accelerator.save_state(save)
    return model.state_dict(), optimizer.state_dict()["state"]


@each_front
def test_accelerate_gives_torchs_run(cls):
    runs = accelerated_run(cls), accelerated_run(torch.optim.AdamW)
    torch.testing.assert_close(*runs, **TOLERANCE)


@each_direction
def test_accelerate_resumes_a_saved_state(saver, loader, tmp_path):
    whole = accelerated_run(saver, save=tmp_path)
    torch.testing.assert_close(accelerated_run(loader, load=tmp_path), whole, **TOLERANCE)


class Automatic(lightning.LightningModule):
    def __init__(self, cls, dtype=torch.float64):
        super().__init__()
        self.cls = cls
        self.layers = mlp(dtype)

    def training_step(self, batch):
        return loss_on(self.layers, batch)

    def configure_optimizers(self):
        optimizer = self.cls(self.layers.parameters(), lr=0.01)
        scheduler = OneCycleLR(optimizer, 0.1, total_steps=9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Automatic):
    def __init__(self, cls):
        super().__init__(cls)
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        with optimizer.toggle_model():
            optimizer.zero_grad()
            self.manual_backward(loss_on(self.layers, batch))
            self.clip_gradients(optimizer, 0.5, "norm")
            optimizer.step()
        self.lr_schedulers().step()
        optimizer.state[self.layers[0].bias]["exp_avg"].mul_(0.5)
        self.saved = optimizer.state_dict()["state"]


def fit(module, folder, *, epochs=2, resume=None, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        default_root_dir=folder,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"logger": False} | options,
    )
    trainer.fit(module, batches(module.layers[0].weight.dtype), ckpt_path=resume)
    return trainer


@each_front
def test_lightning_gives_torchs_run_and_monitors_its_options(cls, tmp_path):
    runs = []
    for each in cls, torch.optim.AdamW:
        module = Automatic(each)
        monitor = LearningRateMonitor("step", log_momentum=True, log_weight_decay=True)
        watching = {"callbacks": [monitor], "logger": CSVLogger(tmp_path), "log_every_n_steps": 1}
        fit(module, tmp_path, accumulate_grad_batches=2, gradient_clip_val=0.5, **watching)
        logs = monitor.lrs, monitor.last_momentum_values, monitor.last_weight_decay_values
        assert all(logs)
        runs.append((module.state_dict(), [list(log.values()) for log in logs]))
    torch.testing.assert_close(*runs, **TOLERANCE)


@each_front
def test_lightnings_manual_optimization_gives_torchs_run(cls, tmp_path):
    runs = []
    for each in cls, torch.optim.AdamW:
        module = Manual(each)
        fit(module, tmp_path)
        runs.append((module.state_dict(), module.saved))
    torch.testing.assert_close(*runs, **TOLERANCE)


@each_direction
def test_lightning_resumes_a_checkpoint(saver, loader, tmp_path):
    whole = Automatic(torch.optim.AdamW)
    fit(whole, tmp_path)
    fit(Automatic(saver), tmp_path, epochs=1).save_checkpoint(tmp_path / "half.ckpt")
    resumed = Automatic(loader)
    fit(resumed, tmp_path, resume=tmp_path / "half.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), **TOLERANCE)


@each_front
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")  # after a skipped step
def test_lightning_clips_under_mixed_precision(cls, precision, tmp_path):
    runs = []
    for each in cls, torch.optim.AdamW:
        # On a CPU, Lightning makes no scaler of its own. This one overflows in its first steps.
        scaler = torch.amp.GradScaler("cpu", 2.0**17) if precision == "16-mixed" else None
        module = Automatic(each, torch.float32)
        plugin = MixedPrecision(precision, "cpu", scaler)
        (optimizer,) = fit(module, tmp_path, plugins=[plugin], gradient_clip_val=0.5).optimizers
        steps = optimizer.state[module.layers[0].bias]["step"].item()
        assert 0 < steps < 8 if scaler else steps == 8
        runs.append((module.state_dict(), steps))
    torch.testing.assert_close(*runs)


def fabric_run(cls, *, save=None, load=None):
    fabric = lightning.Fabric(accelerator="cpu", precision="64-true")
    layers = mlp()
    model, optimizer = fabric.setup(layers, cls(layers[0].parameters(), lr=0.01))
    optimizer.add_param_group({"params": layers[2].parameters(), "lr": 0.05})
    contents = {"model": model, "optimizer": optimizer}
    if load:
        fabric.load(load, contents)
    for epoch in range(1 if load else 0, 2):
        for batch in batches():
            optimizer.zero_grad()
            fabric.backward(loss_on(model, batch))
            fabric.clip_gradients(model, optimizer, max_norm=0.5)
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.9
        if save and epoch == 0:
            fabric.save(save, contents)
    return layers.state_dict(), [optimizer.state[each]["exp_avg"] for each in layers.parameters()]


@each_direction
def test_fabric_gives_torchs_run_and_resumes_it(saver, loader, tmp_path):
    expected = fabric_run(torch.optim.AdamW)
    path = tmp_path / "half.ckpt"
    torch.testing.assert_close(fabric_run(saver, save=path), expected, **TOLERANCE)
    torch.testing.assert_close(fabric_run(loader, load=path), expected, **TOLERANCE)


@each_front
def test_what_is_done_to_lightnings_stand_in_reaches_the_optimizer(cls):
    model = mlp()
    optimizer = cls(model.parameters(), lr=0.01)
    stand_in = lightning.pytorch.core.optimizer.LightningOptimizer(optimizer)
    stand_in.load_state_dict(torch.optim.AdamW(model.parameters(), lr=0.5).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.5
    with oarlock.torch.step_in_backward(stand_in):
        loss_on(model, next(iter(batches()))).backward()
    assert optimizer.state[model[0].bias]["step"] == 1
