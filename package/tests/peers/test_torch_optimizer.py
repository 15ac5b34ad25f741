"""TorchOptimizer, and runs that torch's own optimizers began."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
from torch.optim import lr_scheduler

import oarlock as ol
from oarlock._engine import executor
from oarlock.interop import TorchOptimizer

TOLERANCE = {"rtol": 1e-13, "atol": 1e-13}


def mlp(dtype=torch.float64):
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
    return torch.nn.Sequential(*layers).to(dtype)


def loss_of(model):
    x = torch.linspace(-1, 1, 20, dtype=model[0].weight.dtype).view(5, 4)
    return (model(x).double() - 1).square().mean()


def train(model, optimizer, steps, scheduler=None):
    for _ in range(steps):
        model.zero_grad()
        loss_of(model).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model.state_dict()


def groups(model, **second):
    return [{"params": model[0].parameters()}, {"params": model[2].parameters(), **second}]


def ours(model, name="AdamW", **options):
    parameters = groups(model, learning_rate=0.3)
    return TorchOptimizer(getattr(ol.optimizer, name)(0.01, parameters=parameters, **options))


def theirs(model, name="AdamW", **options):
    if name == "Momentum":
        name, options = "SGD", {"momentum": 0.9, **options}
    return getattr(torch.optim, name)(groups(model, lr=0.003), 0.01, **options)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


SCHEDULERS = {
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 10, eta_min=0.002),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, [0.02, 0.01], total_steps=30),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.01, 4),
    "warm-up from 0": lambda o: lr_scheduler.LambdaLR(o, lambda epoch: min(epoch / 5, 1)),
    "first group at 0": lambda o: lr_scheduler.LambdaLR(o, [lambda e: e % 2, lambda e: 1]),
}


@pytest.mark.parametrize("name", ["AdamW", "Momentum"])
@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
def test_torchs_schedulers_drive_it_with_one_binding_for_each_parameter(name, schedule):
    results = []
    with mock.patch.object(executor, "Binding", wraps=executor.Binding) as bind:
        for build in ours, theirs:
            model = mlp()
            optimizer = build(model, name)
            assert isinstance(optimizer, torch.optim.Optimizer)
            results.append(train(model, optimizer, 20, schedule(optimizer)))
    torch.testing.assert_close(*results, **TOLERANCE)
    assert bind.call_count == len(list(model.parameters()))


@pytest.mark.parametrize("name", ["AdamW", "Adam"])
def test_options_may_be_set_by_hand(name):
    results = []
    for build in ours, theirs:
        model = mlp()
        optimizer = build(model, name)
        train(model, optimizer, 2)
        optimizer.param_groups[1].update(weight_decay=0.3, eps=0.01, betas=(0.5, 0.6))
        optimizer.param_groups[0]["lr"] = rate = torch.tensor(0.5, dtype=torch.float64)
        train(model, optimizer, 2)
        rate.fill_(0.125)
        results.append(train(model, optimizer, 2))
    torch.testing.assert_close(*results, **TOLERANCE)


def test_a_new_decay_still_spares_what_the_callback_spares():
    tensors = {name: torch.ones(1, requires_grad=True) for name in ("weight", "bias")}
    optimizer = TorchOptimizer(
        ol.optimizer.AdamW(
            1.0, parameters=tensors, weight_decay=0, apply_decay_param_fun="weight".__eq__
        )
    )
    (0 * sum(tensors.values())).backward()
    optimizer.param_groups[0]["weight_decay"] = 0.5
    optimizer.step()
    assert [tensor.item() for tensor in tensors.values()] == [0.5, 1]


@pytest.mark.parametrize("change", [{"lr": -1}, {"betas": (0.9, 1.5)}, {"eps": float("nan")}])
def test_a_bad_option_is_refused_before_anything_changes(change):
    model = mlp()
    optimizer = ours(model)
    optimizer.param_groups[0]["lr"] = 0.5
    optimizer.param_groups[1].update(change)
    with pytest.raises(ValueError, match="must be finite"):
        train(model, optimizer, 1)
    assert optimizer.wrapped.get_lr() == 0.01
    torch.testing.assert_close(model.state_dict(), mlp().state_dict(), rtol=0, atol=0)


def test_an_oarlock_scheduler_shows_in_the_groups_and_is_not_overruled():
    model, rate = mlp(), ol.optimizer.lr.StepDecay(0.5, 1, 0.5)
    optimizer = TorchOptimizer(ol.optimizer.SGD(rate, groups(model, learning_rate=0.5)))
    train(model, optimizer, 2, rate)
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert [group["lr"] for group in optimizer.param_groups] == [0.125, 0.0625]
    optimizer.param_groups[0]["lr"] = 1.0
    with pytest.raises(RuntimeError, match="a scheduler gives the rate"):
        optimizer.step()


def test_a_group_may_be_added_with_torchs_keys():
    results = []
    for build in lambda p: TorchOptimizer(ol.optimizer.Adam(parameters=p)), torch.optim.Adam:
        model = mlp()
        optimizer = build(model[0].parameters())
        train(model, optimizer, 2)
        optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.1, "betas": (0.5, 0.9)})
        results.append(train(model, optimizer, 3))
        with pytest.raises(ValueError, match="group"):
            optimizer.add_param_group({"params": model[2].weight})
    torch.testing.assert_close(*results, **TOLERANCE)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_unscales_and_skips(unscale_first):
    results = []
    for build in ours, theirs:
        model, scaler = mlp(torch.float32), torch.amp.GradScaler("cpu", init_scale=256)
        optimizer = build(model, "Momentum")
        for factor in 1, float("inf"), 1, 1:
            optimizer.zero_grad()
            scaler.scale(loss_of(model) * factor).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        results.append((model.state_dict(), scaler.get_scale()))
    torch.testing.assert_close(*results)


def test_a_step_on_float16_weights_unscales_and_counts_its_skips():
    weight = torch.ones(1, dtype=torch.float16, requires_grad=True)
    optimizer = TorchOptimizer(ol.optimizer.SGD(2.0**20, [weight]))
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for factor in float("inf"), 2.0**-26:  # unscaled in float16, the second would be 0
        optimizer.zero_grad()
        scaler.scale(weight.float().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.item(), optimizer.skipped_steps) == (1 - 2.0**-6, 1)


@pytest.mark.parametrize("schedule", [SCHEDULERS["one cycle"], lambda _: None])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_a_resume_through_torch_save_is_exact(dtype, schedule):
    def build():
        model = mlp(dtype)
        optimizer = ours(model, use_lowprecision_moment=True)
        return model, optimizer, schedule(optimizer)

    first, second = build(), build()
    train(*first[:2], 5, first[2])
    for source, target in zip(first, second, strict=True):
        if source is not None:
            target.load_state_dict(through_a_file(source.state_dict()))
    results = [train(model, optimizer, 5, each) for model, optimizer, each in (first, second)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_carries_on_alike(clone):
    model = mlp()
    optimizer = ours(model)
    train(model, optimizer, 2)
    runs = (model, optimizer), clone((model, optimizer))
    for _, each in runs:
        each.param_groups[1]["lr"] = 0.1
    torch.testing.assert_close(*(train(*run, 2) for run in runs), rtol=0, atol=0)


def test_torchs_hooks_and_closure_are_called():
    model, calls = mlp(), []
    optimizer = ours(model)
    names = ["step_pre", "step_post", "state_dict_pre", "state_dict_post"]
    names += ["load_state_dict_pre", "load_state_dict_post"]
    for name in names:
        getattr(optimizer, f"register_{name}_hook")(lambda *_, name=name: calls.append(name))
    with torch.no_grad():
        assert optimizer.step(torch.is_grad_enabled) is True
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == names


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "as_ours"),
    [
        ("Adam", {"weight_decay": 0.1}, {"weight_decay": 0.1}),
        ("AdamW", {"amsgrad": True}, {"amsgrad": True}),
        ("AdamW", {"fused": True}, {}),
        ("Momentum", {"nesterov": True}, {"use_nesterov": True}),
    ],
)
def test_a_run_continues_from_torchs_state_dict(name, options, as_ours, wrapped):
    model = mlp()
    model[0].bias.requires_grad_(False)
    begun = theirs(model, name, **options)
    train(model, begun, 5, lr_scheduler.ExponentialLR(begun, 0.9))
    twin = copy.deepcopy(model)
    resumed = ours(twin, name, **as_ours)
    if wrapped:
        resumed.load_state_dict(through_a_file(begun.state_dict()))
    else:
        resumed = resumed.wrapped
        resumed.set_state_dict(begun.state_dict())
    torch.testing.assert_close(train(twin, resumed, 5), train(model, begun, 5), **TOLERANCE)


def test_torchs_state_follows_its_names():
    model = mlp()
    begun = torch.optim.Adam(model.named_parameters())
    train(model, begun, 3)
    twin = copy.deepcopy(model)
    resumed = ol.optimizer.Adam(parameters=list(twin.named_parameters())[::-1])
    resumed.set_state_dict(begun.state_dict())
    torch.testing.assert_close(train(twin, resumed, 3), train(model, begun, 3), **TOLERANCE)


@pytest.mark.parametrize(
    ("name", "options", "into", "message"),
    [
        ("AdamW", {}, "Adam", "use AdamW"),
        ("Adam", {"weight_decay": 0.1}, "AdamW", "use Adam$"),
        ("AdamW", {"amsgrad": True}, "AdamW", "moment2_max"),
        ("Momentum", {"dampening": 0.5}, "Momentum", "dampening"),
        ("Momentum", {"nesterov": True}, "Momentum", "use_nesterov"),
        ("RMSprop", {}, "AdamW", "square_avg"),
    ],
)
def test_a_run_that_cannot_be_continued_is_refused(name, options, into, message):
    model = mlp()
    begun, optimizer = theirs(model, name, **options), ours(model, into)
    train(model, begun, 1)
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(begun.state_dict())
    assert optimizer.state_dict() == before


def test_only_an_oarlock_optimizer_of_torch_tensors_is_taken():
    with pytest.raises(TypeError, match="one of Oarlock's"):
        TorchOptimizer(theirs(mlp()))
    with pytest.raises(ValueError, match="PyTorch tensors"):
        TorchOptimizer(ol.optimizer.SGD(0.1, [ol.Parameter([1.0])]))


def test_the_scaler_runs_an_overridden_step_on_the_true_gradients():
    weight, scaler, seen = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu"), []

    class Watching(ol.optimizer.SGD):
        def step(self):
            seen.append(weight.grad.item())
            super().step()

    scaler.scale(2 * weight.sum()).backward()
    scaler.step(TorchOptimizer(Watching(0.25, [weight])))
    assert (seen, weight.item()) == ([2.0], 0.5)
