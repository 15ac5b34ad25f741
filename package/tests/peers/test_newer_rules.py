"""Adafactor, ScheduleFreeAdamW and Prodigy beside torch, schedulefree and prodigyopt."""

import copy
import inspect
import io

import accelerate
import prodigyopt
import pytest
import schedulefree
import torch
import transformers
from torch.optim import lr_scheduler

import oarlock as ol
import oarlock.torch
from oarlock._kernels.operations import rewriting
from oarlock.interop import TorchOptimizer
from oarlock.torch import Prodigy, ScheduleFreeAdamW
from tests.optimizer import reference
from tests.peers.test_torch_optimizer import groups, loss_of, mlp, train
from tests.peers.test_trainers import _leave_no_settings, language_model  # noqa: F401

PEERS = {
    "Adafactor": torch.optim.Adafactor,
    "ScheduleFreeAdamW": schedulefree.AdamWScheduleFree,
    "Prodigy": prodigyopt.Prodigy,
}
CASES = [case for case in reference.CASES if case.optimizer in PEERS]
#: Options under which each one moves far in a few steps.
LIVELY = {
    "ScheduleFreeAdamW": {"lr": 0.02, "warmup_steps": 3, "r": 0.5, "weight_decay": 0.1},
    "Prodigy": {"d0": 1e-3, "weight_decay": 0.1, "use_bias_correction": True, "d_coef": 2.0},
}
TOLERANCE = {"rtol": 1e-12, "atol": 1e-13}
each_name = pytest.mark.parametrize("name", LIVELY)


def build(cls, parameters, **options):
    optimizer = cls(parameters, **options)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def both(name):
    return getattr(oarlock.torch, name), PEERS[name]


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


def torchs_options(name, options):
    options = dict(options)
    if name == "Adafactor":
        options["eps"] = options.pop("epsilon1", None), options.pop("epsilon2", 1e-3)
        options["d"] = options.pop("clip_threshold", 1.0)
    else:
        options["betas"] = options.pop("beta1", 0.9), options.pop("beta2", 0.999)
        options["eps"] = options.pop("epsilon", 1e-8)
    return options


def path(cls, case, scale):
    options = dict(case.options)
    rate, clip = options.pop("learning_rate"), options.pop("grad_clip", None)
    weights = {name: torch.tensor(w) for name, w in reference.initial_weights().items()}
    optimizer = build(cls, weights.values(), **torchs_options(case.optimizer, options))
    history = []
    for step, gradients in enumerate(reference.gradients(scale), 1):
        optimizer.param_groups[0]["lr"] = reference.rate_at(rate, step)
        for name, gradient in reference.clipped(gradients, clip, scale).items():
            weights[name].grad = torch.tensor(gradient)
        optimizer.step()
        history.append({name: weight.numpy().copy() for name, weight in weights.items()})
    return reference.flatten(history)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_the_front_and_the_reference_follow_the_peer(case):
    for scale in reference.SCALES:
        ours, theirs = (path(cls, case, scale) for cls in both(case.optimizer))
        exact = reference.flatten(reference.trajectory(case, scale))
        assert reference.update_error(ours, theirs) <= 1e-12
        assert reference.update_error(exact, theirs) <= 1e-12


@each_name
def test_it_has_the_peers_arguments_in_order_and_its_keys(name):
    ours, theirs = (inspect.signature(cls).parameters.values() for cls in both(name))
    shared = [each for each in ours if each.kind != each.KEYWORD_ONLY]
    assert [(x.name, x.default) for x in shared] == [(x.name, x.default) for x in theirs]
    found = []
    for cls in both(name):
        model = mlp()
        train(model, optimizer := build(cls, model.parameters(), **LIVELY[name]), 6)
        state_dict = optimizer.state_dict()
        state_dict["param_groups"][0].pop("maximize", None)
        numbers = {k: v for k, v in state_dict["param_groups"][0].items() if v is not None}
        state = [{k: v for k, v in e.items() if k != "step"} for e in state_dict["state"].values()]
        found.append([numbers, state, list(map(set, state_dict["state"].values()))])
    torch.testing.assert_close(found[0][:2], found[1][:2], **TOLERANCE)
    assert found[0][2] == found[1][2]


@each_name
def test_groups_a_warmup_from_zero_and_missing_gradients_give_the_peers_run(name):
    runs = []
    for cls in both(name):
        model = mlp()
        model[2].bias.requires_grad_(False)
        second = {"weight_decay": 0.0, "eps": 1e-4}
        second |= {} if name == "Prodigy" else {"lr": 0.05, "warmup_steps": 0, "betas": (0.5, 0.9)}
        optimizer = build(cls, groups(model, **second), **LIVELY[name])
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda t: min(t / 2, 3 / (t + 1)))
        for step in range(12):
            model.zero_grad()
            loss_of(model).backward()
            if step % 3 != 2:
                model[0].bias.grad = None
            optimizer.step()
            scheduler.step()
        if hasattr(optimizer, "eval"):
            optimizer.eval()
        runs.append(model.state_dict())
    torch.testing.assert_close(*runs, **TOLERANCE)
    assert loss_of(model) < loss_of(mlp()) / 1.1


@pytest.mark.parametrize("name", PEERS)
def test_oarlocks_own_class_gives_the_peers_run_and_average(name):
    options = LIVELY.get(name, {"lr": 0.1}) | {"lr": 0.5}
    model, twin = mlp(), mlp()
    for each in model, twin:
        each[2].bias.requires_grad_(False)
    theirs = build(PEERS[name], groups(twin, weight_decay=0.3), **options)
    rate = options.pop("lr")
    core = getattr(ol.optimizer, name)(rate, parameters=groups(model, weight_decay=0.3), **options)
    ours = TorchOptimizer(core)
    train(twin, theirs, 8, lr_scheduler.CosineAnnealingLR(theirs, 12))
    train(model, ours, 8, lr_scheduler.CosineAnnealingLR(ours, 12))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), **TOLERANCE)
    if name == "ScheduleFreeAdamW":
        theirs.eval()
        with ours.averaged():
            torch.testing.assert_close(model.state_dict(), twin.state_dict(), **TOLERANCE)


@each_name
@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize(("saver", "loader"), [(0, 0), (0, 1), (1, 0)])
@pytest.mark.parametrize("steps", [0, 4])
def test_a_checkpoint_goes_both_ways(name, mode, saver, loader, steps):
    model, resumed = mlp(), mlp()
    model[2].bias.data.zero_()  # for which prodigyopt keeps a single 0
    first = build(both(name)[saver], groups(model), **LIVELY[name])
    train(model, first, steps)
    getattr(first, mode, list)()
    second = build(both(name)[loader], groups(resumed), **LIVELY[name])
    second.load_state_dict(saved(first.state_dict()))
    resumed.load_state_dict(model.state_dict())
    for optimizer in first, second:
        getattr(optimizer, "train", list)()
    tolerance = {"rtol": 0, "atol": 0} if saver == loader else TOLERANCE
    torch.testing.assert_close(train(resumed, second, 4), train(model, first, 4), **tolerance)


@each_name
def test_a_copy_and_an_added_group_go_on_as_the_original_does(name):
    model = mlp()
    optimizer = build(both(name)[0], model[0].parameters(), **LIVELY[name])
    train(model, optimizer, 4)
    optimizer.add_param_group({"params": model[2].parameters()})
    train(model, optimizer, 2)
    copied = copy.deepcopy((model, optimizer))
    torch.testing.assert_close(train(*copied, 3), train(model, optimizer, 3), rtol=0, atol=0)
    assert not torch.equal(model[2].weight, mlp()[2].weight)


@each_name
def test_another_optimizers_checkpoint_is_refused(name):
    model = mlp()
    train(model, adam := torch.optim.AdamW(model.parameters()), 1)
    optimizer = build(both(name)[0], model.parameters())
    with pytest.raises(ValueError, match="lack"):
        optimizer.load_state_dict(adam.state_dict())
    assert not optimizer.state


@each_name
def test_a_skipped_step_is_not_counted(name):
    weight = torch.ones(2, requires_grad=True)
    optimizer = build(both(name)[0], [weight], grad_clip=ol.nn.ClipGradByGlobalNorm(1.0))
    weight.grad = torch.tensor([1.0, torch.inf])
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert optimizer.param_groups[0]["k"] == 0
    weight.grad = torch.ones(2)
    optimizer.step()
    assert optimizer.param_groups[0]["k"] == 1


@each_name
def test_it_cannot_step_in_backward(name):
    with pytest.raises(ValueError, match="step_in_backward cannot"):
        oarlock.torch.step_in_backward(build(both(name)[0], mlp().parameters()))


def test_prodigy_follows_a_new_estimate_in_its_group():
    runs = []
    for cls in both("Prodigy"):
        model = mlp()
        train(model, optimizer := cls(groups(model)), 2)
        optimizer.param_groups[0].update(d=0.01, d_max=0.01)
        runs.append([train(model, optimizer, 3), optimizer.param_groups[1]["d"]])
    torch.testing.assert_close(*runs, rtol=1e-9, atol=0)  # a distance of 1e-6 keeps ten digits


@pytest.mark.parametrize("option", [{"slice_p": 11}, {"fsdp_in_use": True}])
def test_what_prodigy_lacks_is_refused_wherever_it_is_asked_for(option):
    model, refusal = mlp(), pytest.raises(ValueError, match=next(iter(option)))
    with refusal:
        Prodigy(model.parameters(), **option)
    optimizer = Prodigy(model.parameters())
    with refusal:
        optimizer.load_state_dict(prodigyopt.Prodigy(model.parameters(), **option).state_dict())
    train(model, optimizer, 1)
    optimizer.param_groups[0].update(option)
    with refusal:
        optimizer.step()


def test_a_step_in_eval_mode_is_refused():
    model = mlp()
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        train(model, ScheduleFreeAdamW(model.parameters()), 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_evaluating_changes_no_later_step(dtype):
    model, twin = mlp(dtype), mlp(dtype)
    optimizer, plain = (build(ScheduleFreeAdamW, each.parameters()) for each in (model, twin))
    for _ in range(3):
        train(model, optimizer, 3)
        with optimizer.averaged():
            average = copy.deepcopy(model.state_dict())
            with pytest.raises(RuntimeError, match="inside averaged"):
                optimizer.eval()
        with torch.inference_mode():
            optimizer.eval()
        optimizer.eval()
        torch.testing.assert_close(model.state_dict(), average, rtol=0, atol=0)
        with optimizer.averaged():
            torch.testing.assert_close(model.state_dict(), average, rtol=0, atol=0)
        optimizer.train()
    torch.testing.assert_close(model.state_dict(), train(twin, plain, 9), rtol=0, atol=0)


def test_weights_written_in_eval_mode_are_the_new_average():
    runs = []
    for cls in both("ScheduleFreeAdamW"):
        model = mlp()
        train(model, optimizer := build(cls, model.parameters()), 3)
        optimizer.eval()
        model[0].weight.data[1] = 0.5
        optimizer.train()
        runs.append(train(model, optimizer, 2))
    torch.testing.assert_close(*runs, **TOLERANCE)


AVERAGING = {
    "front": lambda params: oarlock.torch.AdamW(params, 0.1, ema_decay=0.5),
    "wrapped": lambda params: TorchOptimizer(
        ol.optimizer.AdamW(0.1, parameters=params, ema_decay=0.5)
    ),
}


@pytest.mark.parametrize("make", AVERAGING.values(), ids=AVERAGING)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_the_ema_is_torchs_and_its_block_guards_the_run(make, dtype):
    weight = torch.ones(3, 2, dtype=dtype, requires_grad=True)
    optimizer, expected = make([weight]), weight.detach().clone()
    for _ in range(3):
        weight.grad = torch.randn_like(weight)
        optimizer.step()
        expected.lerp_(weight.detach(), 0.5)
    before, stale, state = weight.detach().clone(), weight * weight, saved(optimizer.state_dict())
    with optimizer.averaged():
        torch.testing.assert_close(weight.detach(), expected, **TOLERANCE)
        for action in (
            optimizer.step,
            optimizer.state_dict,
            lambda: optimizer.load_state_dict(state),
        ):
            with pytest.raises(RuntimeError, match="inside averaged"):
                action()
        optimizer.zero_grad()
    assert torch.equal(weight, before)
    with pytest.raises(RuntimeError, match="inplace"):
        stale.abs().sum().backward()
    resumed = make([weight])
    resumed.load_state_dict(state)
    with resumed.averaged():
        torch.testing.assert_close(weight.detach(), expected, **TOLERANCE)


def test_a_model_that_is_cast_inside_the_block_gets_its_weights_back():
    model = mlp(torch.float32)
    before = copy.deepcopy(train(model, optimizer := AVERAGING["front"](model.parameters()), 2))
    with pytest.warns(RuntimeWarning, match="changed inside"), optimizer.averaged():
        model.half().float()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def hugging_face_run(cls, folder, dtype, resume=None, **options):
    """It evaluates before it saves, so each checkpoint is in eval mode."""
    model = language_model().to(dtype)
    tokens = torch.randint(16, (24, 6), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        eval_strategy="steps",
        eval_steps=3,
        warmup_steps=1,
        per_device_train_batch_size=2,
        weight_decay=0.1,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    data = {"train_dataset": rows, "eval_dataset": rows[:4]}
    trainer = transformers.Trainer(
        model, arguments, **data, optimizer_cls_and_kwargs=(cls, options)
    )
    trainer.train(resume_from_checkpoint=resume)
    return model.state_dict()


@each_name
def test_hugging_faces_trainer_gives_the_peers_run(name, tmp_path):
    options = {key: value for key, value in LIVELY[name].items() if key != "weight_decay"}
    runs = [hugging_face_run(cls, tmp_path, torch.float64, **options) for cls in both(name)]
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_hugging_faces_trainer_resumes_from_eval_mode_bit_for_bit(dtype, tmp_path):
    whole = hugging_face_run(ScheduleFreeAdamW, tmp_path / "whole", dtype, lr=0.01)
    checkpoint = tmp_path / "whole" / "checkpoint-3"
    assert not torch.load(checkpoint / "optimizer.pt")["param_groups"][0]["train_mode"]
    resumed = hugging_face_run(ScheduleFreeAdamW, tmp_path, dtype, str(checkpoint), lr=0.01)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_accelerate_resumes_from_eval_mode_bit_for_bit(dtype, tmp_path):
    def prepared():
        accelerator, model = accelerate.Accelerator(cpu=True), mlp(dtype)
        return accelerator, *accelerator.prepare(model, ScheduleFreeAdamW(model.parameters()))

    (accelerator, model, optimizer), (second, resumed, later) = prepared(), prepared()
    optimizer.train()
    train(model, optimizer, 4)
    optimizer.eval()
    accelerator.save_state(tmp_path)
    second.load_state(tmp_path)
    optimizer.train()
    later.train()
    torch.testing.assert_close(train(resumed, later, 3), train(model, optimizer, 3), rtol=0, atol=0)


def test_a_parameter_whose_only_step_was_skipped_has_no_average():
    w = torch.ones(2, requires_grad=True)
    optimizer = oarlock.torch.ScheduleFreeAdamW([w], grad_clip=ol.nn.ClipGradByGlobalNorm(1.0))
    optimizer.train()
    w.grad = torch.full([2], torch.inf)
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    w.data.fill_(10)
    with optimizer.averaged():
        assert w.tolist() == [10, 10]
    optimizer.eval()
    assert w.tolist() == [10, 10]


def test_an_eval_that_fails_half_way_changes_nothing(monkeypatch):
    weights = [torch.ones(2, requires_grad=True), torch.ones(3, requires_grad=True)]
    optimizer = oarlock.torch.ScheduleFreeAdamW(weights, lr=0.1)
    optimizer.train()
    for _ in range(3):
        for w in weights:
            w.grad = torch.ones_like(w)
        optimizer.step()
    before, rewrite = [w.tolist() for w in weights], rewriting.rewrite

    def failing(target, *arguments, keep):
        if keep and target.size == 3:
            raise MemoryError
        return rewrite(target, *arguments, keep=keep)

    monkeypatch.setattr(rewriting, "rewrite", failing)
    with pytest.raises(MemoryError):
        optimizer.eval()
    assert [w.tolist() for w in weights] == before
