"""Whatever a program does to one of `oarlock.torch`'s optimizers, beside the same on torch's."""

import collections
import copy
import gc
import inspect
import io
import pickle
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint

import oarlock as ol
import oarlock.torch
from oarlock.interop import TorchOptimizer
from tests.optimizer.staged import Distance, Factored
from tests.peers.test_torch_optimizer import TOLERANCE, loss_of, mlp, through_a_file, train


def wrapped(parameters, lr, **options):
    return TorchOptimizer(ol.optimizer.AdamW(lr, parameters=parameters, **options))


each_front = pytest.mark.parametrize(
    "make", [oarlock.torch.AdamW, wrapped], ids=["class", "wrapped"]
)


def assert_same_runs(make, program):
    """Run ``program(model, optimizer)`` after two steps, and take three more."""
    results = []
    for build in make, torch.optim.AdamW:
        model = mlp()
        optimizer = build(model.parameters(), lr=0.01)
        train(model, optimizer, 2)
        program(model, optimizer)
        weights = train(model, optimizer, 3)
        results.append((weights, optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results, **TOLERANCE)


def write_in_place(model, optimizer):
    optimizer.state[model[0].weight]["exp_avg"].mul_(0.5)
    optimizer.state[model[0].bias]["step"].fill_(9)


def assign_and_then_write(model, optimizer):
    moment = optimizer.state[model[0].weight]["exp_avg"] = torch.ones_like(model[0].weight)
    train(model, optimizer, 1)
    moment.mul_(3)


def assign_another_layout(model, optimizer):
    optimizer.state[model[0].weight]["exp_avg"] = torch.ones(4, 8, dtype=torch.float64).T


def swap_data(model, optimizer):
    moment = optimizer.state[model[0].weight]["exp_avg_sq"]
    moment.data = 2 * moment


def replace_entry(model, optimizer):
    optimizer.state[model[2].bias] = copy.deepcopy(optimizer.state[model[2].bias])
    optimizer.state[model[2].bias]["step"] = torch.tensor(20.0)


def replace_state(model, optimizer):
    optimizer.state = collections.defaultdict(dict, {model[0].bias: optimizer.state[model[0].bias]})


def prune(model, optimizer):
    """Keep some hidden units, and move their moments to new parameters."""
    keep = torch.tensor([0, 5, 5, 2])
    for layer, name, axis in (
        (model[0], "weight", 0),
        (model[0], "bias", 0),
        (model[2], "weight", 1),
    ):
        old = getattr(layer, name)
        new = torch.nn.Parameter(old.detach().index_select(axis, keep))
        entry = optimizer.state.pop(old)
        for key in "exp_avg", "exp_avg_sq":
            entry[key] = entry[key].index_select(axis, keep)
        params = optimizer.param_groups[0]["params"]
        params[[each is old for each in params].index(True)] = new
        optimizer.state[new] = entry
        setattr(layer, name, new)


def grow_in_place(model, optimizer):
    for parameter in model[2].weight, model[2].bias:
        parameter.data = torch.cat([parameter.data, torch.zeros_like(parameter)])
        for key in "exp_avg", "exp_avg_sq":
            entry = optimizer.state[parameter]
            entry[key] = torch.cat([entry[key], torch.zeros_like(entry[key])])


def regroup(model, optimizer):
    (group,) = optimizer.param_groups
    first, *rest = group["params"]
    optimizer.param_groups = [
        group | {"params": [], "lr": 5.0, "lr_scale": 2},
        group | {"params": rest[::-1], "lr": 0.1},
        group | {"params": [first], "maximize": True},
    ]


def set_rate_in_closure(model, optimizer):
    def closure():
        optimizer.param_groups[0].update(lr=0.3, betas=[0.5, 0.6])
        return loss_of(model).backward()

    optimizer.step(closure)
    optimizer.param_groups[0]["betas"][0] = 0.25


def move_state(model, optimizer):
    for entry in optimizer.state.values():
        for key, value in entry.items():
            entry[key] = value.to("cpu", copy=True)


def move_data(model, optimizer):
    train(model, optimizer, 1)
    for entry in optimizer.state.values():
        entry["step"].data = entry["step"].data + 4


def edit_state_and_an_option(model, optimizer):
    optimizer.state[model[0].bias].clear()
    optimizer.param_groups[0]["maximize"] = True
    optimizer.zero_grad()


def regroup_and_edit_an_option(model, optimizer):
    regroup(model, optimizer)
    optimizer.zero_grad()
    optimizer.param_groups[1]["maximize"] = True
    optimizer.zero_grad()


def edit_an_array_in_place(model, optimizer):
    rate = optimizer.param_groups[0]["lr"] = np.array(0.25)
    train(model, optimizer, 1)
    rate[...] = 0.125


def edit_defaults_and_add_groups(model, optimizer):
    params = optimizer.param_groups[0]["params"]
    first, second = params.pop(), params.pop()
    optimizer.param_groups[0]["lr"] = 0.2
    optimizer.add_param_group({"params": first})
    optimizer.defaults.update(lr=0.05, betas=(0.5, 0.6))
    group = {"params": second}
    optimizer.add_param_group(group)
    optimizer.add_param_group({"params": [], "lr": 7.0})
    group["eps"] = 0.5


def keep_own_values_through_a_load(model, optimizer):
    step = optimizer.state[model[0].bias]["step"]
    optimizer.state[model[0].bias]["slow"] = torch.ones(8)
    optimizer.state["rounds"] = 3
    train(model, optimizer, 1)
    step += 2
    saved = through_a_file(optimizer.state_dict())
    optimizer.state[model[2].bias]["later"] = 1
    optimizer.load_state_dict(saved)


def load_an_old_checkpoint_twice(model, optimizer):
    saved = through_a_file(optimizer.state_dict())
    for entry in saved["state"].values():
        entry["step"] = 7
    (group,) = saved["param_groups"]
    old_keys = "params", "lr", "betas", "eps", "weight_decay"
    saved = {"state": saved["state"], "param_groups": [{key: group[key] for key in old_keys}]}
    optimizer.param_groups[0]["maximize"] = True
    train(model, optimizer, 1)
    optimizer.load_state_dict(saved)
    optimizer.load_state_dict(saved)


def load_from_before_any_step(model, optimizer):
    optimizer.load_state_dict(torch.optim.AdamW(model.parameters(), 0.3).state_dict())


def step_a_shallow_copy(model, optimizer):
    twin = copy.copy(optimizer)
    for each in twin, optimizer, twin:
        train(model, each, 1)


def step_in_each_mode(model, optimizer):
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            optimizer.step()


def step_compiled(model, optimizer):
    torch.compiler.reset()
    # Compiling torch's own step would change no result, and take seconds.
    compiled = torch.compile(backend="eager", disable=type(optimizer) is torch.optim.AdamW)

    def step():
        optimizer.step()
        optimizer.state[model[0].bias]["exp_avg"].mul_(0.5)
        optimizer.zero_grad()

    for function in step, step, optimizer.step:
        loss_of(model).backward()
        compiled(function)()


def look_ahead(model, optimizer):
    """Keep slow weights in the optimizer's own state."""
    for _ in range(3):
        train(model, optimizer, 1)
        for parameter in model.parameters():
            entry = optimizer.state[parameter]
            entry["slow"] = (entry.get("slow", 0) + parameter.detach()) / 2
            parameter.data.copy_(entry["slow"])


def sharpness_aware(model, optimizer):
    """Share the groups with another optimizer, which swaps the weights' memory."""
    outer = torch.optim.Optimizer(optimizer.param_groups, {"rho": 0.05})
    outer.param_groups = optimizer.param_groups
    for _ in range(2):
        for parameter in model.parameters():
            outer.state[parameter]["old"] = parameter.data.clone()
            parameter.data.add_(parameter.grad, alpha=outer.param_groups[0]["rho"])
        outer.zero_grad()
        loss_of(model).backward()
        for parameter in model.parameters():
            parameter.data = outer.state[parameter]["old"]
        outer.param_groups[0]["lr"] *= 2
        optimizer.step()


def average_weights(model, optimizer):
    averaged = swa_utils.AveragedModel(model)
    scheduler = swa_utils.SWALR(optimizer, 0.05, anneal_epochs=2)
    for _ in range(3):
        train(model, optimizer, 1, scheduler)
        averaged.update_parameters(model)
    model.load_state_dict(averaged.module.state_dict())


PROGRAMS = {
    "nothing": lambda model, optimizer: None,
    "clear": lambda model, optimizer: optimizer.state.clear(),
    "clear one": lambda model, optimizer: optimizer.state[model[0].bias].clear(),
    "delete one": lambda model, optimizer: optimizer.state.pop(model[2].weight),
    "drop a parameter": lambda model, optimizer: optimizer.state.pop(
        optimizer.param_groups[0]["params"].pop()
    ),
    "maximize": lambda model, optimizer: optimizer.param_groups[0].update(maximize=True),
    "zero rate": lambda model, optimizer: optimizer.param_groups[0].update(lr=0),
    "own key": lambda model, optimizer: optimizer.state[model[0].bias].update(age=torch.ones(1)),
    "reload": lambda model, optimizer: optimizer.load_state_dict(optimizer.state_dict()),
} | {
    program.__name__: program
    for program in (
        write_in_place,
        assign_and_then_write,
        assign_another_layout,
        swap_data,
        replace_entry,
        replace_state,
        prune,
        grow_in_place,
        regroup,
        set_rate_in_closure,
        move_state,
        move_data,
        edit_state_and_an_option,
        regroup_and_edit_an_option,
        edit_an_array_in_place,
        edit_defaults_and_add_groups,
        keep_own_values_through_a_load,
        load_an_old_checkpoint_twice,
        load_from_before_any_step,
        step_a_shallow_copy,
        step_in_each_mode,
        step_compiled,
        look_ahead,
        sharpness_aware,
        average_weights,
    )
}


@each_front
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_an_edit_has_the_effect_that_it_has_on_torchs(make, program):
    assert_same_runs(make, program)


@each_front
def test_state_is_empty_until_a_parameter_has_a_gradient(make):
    model = mlp()
    optimizer = make(model.parameters(), lr=0.01)
    optimizer.step()
    assert not optimizer.state
    model[2].bias.grad = torch.ones(1, dtype=torch.float64)
    optimizer.step()
    assert [parameter is model[2].bias for parameter in optimizer.state] == [True]


@each_front
def test_a_state_dict_shares_memory_with_the_state(make):
    model = mlp()
    optimizer = make(model.parameters(), lr=0.01)
    train(model, optimizer, 1)
    saved = optimizer.state_dict()["state"][0]["exp_avg"]
    assert saved is optimizer.state[model[0].weight]["exp_avg"]


def test_a_load_takes_no_copy():
    model = mlp()
    theirs, ours = torch.optim.AdamW(model.parameters()), oarlock.torch.AdamW(model.parameters())
    train(model, theirs, 1)
    saved = through_a_file(theirs.state_dict())
    ours.load_state_dict(saved)
    train(model, ours, 1)
    assert ours.state[model[0].weight]["exp_avg"] is saved["state"][0]["exp_avg"]


@pytest.mark.parametrize("options", [{}, {"multi_precision": False, "moment_bits": 16}])
@pytest.mark.parametrize("how", ["file", "pickle", "deepcopy"])
def test_a_16_bit_run_resumes_exactly(how, options):
    model = mlp(torch.bfloat16)
    optimizer = oarlock.torch.AdamW(model.parameters(), **options)
    train(model, optimizer, 3)
    if how == "file":
        twin = copy.deepcopy(model)
        resumed = oarlock.torch.AdamW(twin.parameters(), 5.0, **options)
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    else:
        pair = model, optimizer
        twin, resumed = (
            copy.deepcopy(pair) if how == "deepcopy" else pickle.loads(pickle.dumps(pair))
        )
    torch.testing.assert_close(train(twin, resumed, 9), train(model, optimizer, 9), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved["state"][1].pop("exp_avg_sq"), "lacks"),
        (lambda saved: saved["state"][3].update(exp_avg=torch.ones(7)), "must have shape"),
        (
            lambda saved: (
                saved["param_groups"][0].update(nesterov=False),
                saved["state"][1].popitem(),
            ),
            "lacks",
        ),
        (lambda saved: saved["param_groups"][0].update(lr=-1), "lr must be"),
        (lambda saved: saved["param_groups"][0].update(differentiable=True), "differentiable"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), "sizes"),
    ],
)
def test_a_refused_load_changes_nothing(spoil, message):
    def program(model, optimizer):
        if isinstance(optimizer, oarlock.torch.AdamW):
            saved = through_a_file(optimizer.state_dict())
            saved["state"][0]["exp_avg"].zero_()
            saved["param_groups"][0]["eps"] = 0.5
            spoil(saved)
            with pytest.raises(ValueError, match=message):
                optimizer.load_state_dict(saved)

    assert_same_runs(oarlock.torch.AdamW, program)


def test_complex_frozen_and_late_parameters_behave_as_under_torch():
    results = []
    for module in oarlock.torch, torch.optim:
        torch.manual_seed(0)
        wave = torch.randn(3, dtype=torch.complex128, requires_grad=True)
        packed = torch.nn.Parameter(torch.ones(3, dtype=torch.uint8), requires_grad=False)
        lazy = torch.nn.LazyLinear(2, dtype=torch.float64)
        optimizer = module.Adam([packed, wave, *lazy.parameters()], torch.tensor(0.125))
        for _ in range(3):
            optimizer.zero_grad()
            (lazy((wave * wave.conj() * wave).abs() * packed)).sum().backward()
            optimizer.step()
        lazy.requires_grad_(False)  # its gradients are still there
        optimizer.step()
        results.append((wave, lazy.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-7)  # torch's tensor rate is float32


def test_a_model_may_change_its_type_after_the_optimizer_has_stepped():
    model = mlp(torch.float32)
    optimizer = oarlock.torch.AdamW(model.parameters())
    train(model, optimizer, 1)
    train(model.double(), optimizer, 1)
    entry = optimizer.state[model[0].weight]
    assert (entry["exp_avg"].dtype, entry["step"].item()) == (torch.float64, 2)


@pytest.mark.parametrize("key", ["differentiable", "capturable"])
def test_what_cannot_be_done_is_refused_at_the_start_and_later(key):
    model = mlp()
    with pytest.raises(ValueError, match=f"{key}=True is not supported"):
        oarlock.torch.AdamW(model.parameters(), **{key: True})
    optimizer = oarlock.torch.AdamW(model.parameters())
    train(model, optimizer, 1)
    optimizer.param_groups[0][key] = True
    with pytest.raises(ValueError, match=f"{key}=True is not supported"):
        optimizer.step()


@pytest.mark.parametrize(
    "clip", [ol.nn.ClipGradByGlobalNorm(0.1), ol.nn.ClipGradByValue(0.1, -0.02)]
)
def test_a_clip_acts_on_the_gradient_before_maximize_turns_it(clip):
    ours, theirs = mlp(), mlp()
    train(ours, oarlock.torch.Adam(ours.parameters(), 0.1, eps=1, maximize=True, grad_clip=clip), 3)
    optimizer = torch.optim.Adam(theirs.parameters(), 0.1, eps=1, maximize=True)

    def clip_by_hand(*_):
        gradients = [parameter.grad for parameter in theirs.parameters()]
        norm = torch.nn.utils.get_total_norm(gradients)
        for gradient in gradients:
            by_value = isinstance(clip, ol.nn.ClipGradByValue)
            gradient.clamp_(-0.02, 0.1) if by_value else gradient.mul_(0.1 / norm)

    optimizer.register_step_pre_hook(clip_by_hand)
    torch.testing.assert_close(ours.state_dict(), train(theirs, optimizer, 3), **TOLERANCE)


def test_only_float16_weights_take_unscaling_away_from_the_scaler():
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        optimizer = oarlock.torch.AdamW(mlp(dtype).parameters())
        assert optimizer._step_supports_amp_scaling == (dtype == torch.float16)


@each_front
def test_no_attribute_makes_a_trainer_unwrap_it(make):
    assert not hasattr(make(mlp().parameters(), lr=0.1), "optimizer")


@each_front
def test_its_state_is_freed_with_it(make):
    model = mlp()
    optimizer = make(model.parameters(), lr=0.01)
    train(model, optimizer, 1)
    optimizer.state_dict()
    watched = weakref.ref(optimizer.state[model[0].weight]["exp_avg"])
    gc.disable()
    try:
        del optimizer
        assert watched() is None
    finally:
        gc.enable()


def test_a_wrapper_shows_what_is_done_to_the_optimizer_inside_it():
    model = mlp()
    inner = ol.optimizer.AdamW(0.01, parameters=model[0].parameters())
    train(model, inner, 1)
    optimizer = TorchOptimizer(inner)
    assert optimizer.state[model[0].bias]["step"] == 1
    inner.state_of(model[0].bias).clear()
    assert model[0].bias not in optimizer.state
    inner.add_param_group({"params": model[2].parameters(), "learning_rate": 0.5})
    old, model[0].weight = model[0].weight, torch.nn.Parameter(model[0].weight.detach().clone())
    inner.replace_parameter(old, model[0].weight)
    inner.set_lr(0.5)
    train(model, optimizer, 1)
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.25]
    assert [optimizer.state[each]["step"] for each in model.parameters()] == [2, 1, 1, 1]


@pytest.mark.parametrize("cls", [Factored, Distance, ol.optimizer.LBFGS])
def test_any_wrapped_optimizer_resumes_from_its_state_dict(cls):
    def run(model, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = loss_of(model) + sum(each.square().sum() for each in model.parameters())
            loss.backward()
            return loss

        for _ in range(2):
            optimizer.step(closure)
        return model.state_dict()

    model = mlp()
    optimizer = TorchOptimizer(cls(0.01, parameters=model.parameters()))
    run(model, optimizer)
    twin = copy.deepcopy(model)
    resumed = TorchOptimizer(cls(0.5, parameters=twin.parameters()))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    torch.testing.assert_close(run(twin, resumed), run(model, optimizer), rtol=0, atol=0)


@each_front
def test_a_step_in_backward_gives_the_same_run_and_keeps_no_gradient(make):
    runs = []
    for in_backward in True, False:
        model = mlp()
        optimizer = make(model.parameters(), lr=0.01, grad_clip=ol.nn.ClipGradByNorm(0.1))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        hooks = oarlock.torch.step_in_backward(optimizer) if in_backward else None
        for step in range(4):
            optimizer.zero_grad()
            loss_of(model).backward()
            assert all(each.grad is None for each in model.parameters()) == in_backward
            if not in_backward:
                optimizer.step()
            scheduler.step()
            if step == 1:
                optimizer.state[model[0].bias].clear()
        if hooks:
            hooks.remove()
        runs.append((train(model, optimizer, 1), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


class Noting(oarlock.torch.AdamW):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (
            lambda given: oarlock.torch.Adam(given, grad_clip=ol.nn.ClipGradByGlobalNorm(1)),
            ValueError,
            "global norm",
        ),
        (lambda given: TorchOptimizer(Distance(0.1, given)), ValueError, "all parameters at once"),
        (lambda given: TorchOptimizer(ol.optimizer.LBFGS(parameters=given)), ValueError, "LBFGS"),
        (Noting, ValueError, "own step"),
        (torch.optim.Adam, TypeError, "one of oarlock.torch's"),
    ],
)
def test_a_step_in_backward_refuses_what_it_cannot_honour(make, error, message):
    with pytest.raises(error, match=message):
        oarlock.torch.step_in_backward(make(mlp().parameters()))


def test_a_step_in_backward_refuses_a_second_registration_and_step_pre_hooks():
    model = mlp()
    optimizer = oarlock.torch.AdamW(model.parameters())
    with oarlock.torch.step_in_backward(optimizer):
        for each in optimizer, oarlock.torch.Adam(model[2].parameters()):
            with pytest.raises(ValueError, match="already"):
                oarlock.torch.step_in_backward(each)
    with oarlock.torch.step_in_backward(optimizer):
        optimizer.register_step_pre_hook(lambda *_: None)
        with pytest.raises(ValueError, match="pre-hooks"):
            loss_of(model).backward()
    assert not optimizer.state


def checkpointed_loss(layers, reentrant):
    x = torch.linspace(-1, 1, 8, dtype=torch.float64).view(2, 4).requires_grad_()
    for layer in layers:
        x = checkpoint(layer, x, use_reentrant=reentrant).tanh()
    return x.square().sum()


@pytest.mark.parametrize(
    ("reentrant", "order"), [(False, [0, 1]), (True, [0, 1]), (False, [0, 1, 0])]
)
def test_a_step_in_backward_allows_checkpoints_and_unused_parameters(reentrant, order):
    runs = []
    for module in oarlock.torch, torch.optim:
        torch.manual_seed(0)
        layers = torch.nn.ModuleList(torch.nn.Linear(4, 4).double() for _ in range(3))
        optimizer = module.AdamW(layers.parameters(), 0.1)
        if module is oarlock.torch:
            oarlock.torch.step_in_backward(optimizer)
        for _ in range(3):
            checkpointed_loss([layers[at] for at in order], reentrant).backward()
            if module is torch.optim:
                optimizer.step()
                optimizer.zero_grad()
        runs.append((layers.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*runs, **TOLERANCE)


def test_a_step_in_backward_refuses_a_gradient_that_comes_in_parts():
    layer = torch.nn.Linear(4, 4).double()
    oarlock.torch.step_in_backward(oarlock.torch.AdamW(layer.parameters()))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        checkpointed_loss([layer, layer], reentrant=True).backward()


def test_the_scaler_refuses_to_follow_a_step_in_backward():
    model = mlp(torch.float32)
    optimizer = oarlock.torch.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cpu")
    with oarlock.torch.step_in_backward(optimizer):
        scaler.scale(loss_of(model)).backward()
    with pytest.raises(AssertionError, match="No inf checks"):
        scaler.step(optimizer)


SCHEDULERS = {
    "LambdaLR": lambda _: [lambda epoch: epoch % 3],
    "MultiplicativeLR": lambda _: [lambda epoch: 0.9],
    "StepLR": lambda _: [2],
    "MultiStepLR": lambda _: [[1, 3]],
    "ConstantLR": lambda _: [],
    "LinearLR": lambda _: [],
    "ExponentialLR": lambda _: [0.9],
    "PolynomialLR": lambda _: [],
    "CosineAnnealingLR": lambda _: [4],
    "CosineAnnealingWarmRestarts": lambda _: [3],
    "CyclicLR": lambda _: [0.001, 0.1, 2],
    "OneCycleLR": lambda _: [0.1, 9],
    "ReduceLROnPlateau": lambda _: ["min", 0.5, 1],
    "SequentialLR": lambda o: [[lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [3]],
    "ChainedScheduler": lambda o: [[lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)]],
}


@each_front
@pytest.mark.parametrize("name", sorted(set(lr_scheduler.__all__) - {"LRScheduler"}))
def test_each_of_torchs_schedulers_drives_it(make, name):
    def program(model, optimizer):
        first = [] if name == "ChainedScheduler" else [optimizer]
        scheduler = getattr(lr_scheduler, name)(*first, *SCHEDULERS[name](optimizer))
        for _ in range(6):
            train(model, optimizer, 1)
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))

    assert_same_runs(make, program)


@pytest.mark.parametrize("order", [("Adam", "AdamW"), ("AdamW", "Adam")])
def test_hooks_are_called_once_and_in_torchs_order(order):
    def calls_of(cls):
        calls = []
        optimizer = cls(mlp().parameters())
        for event in "step", "state_dict", "load_state_dict":
            for when in "pre", "post":
                register = getattr(optimizer, f"register_{event}_{when}_hook")
                register(lambda *_, name=(event, when): calls.append(name))
                if event != "step":
                    register(lambda *_, name=event: calls.append(name), prepend=True)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        return calls

    for name in order:
        cls = getattr(oarlock.torch, name)
        expected = calls_of(getattr(torch.optim, name))
        assert calls_of(cls) == calls_of(type("Subclass", (cls,), {})) == expected


def test_a_subclass_may_have_its_own_methods_keys_and_attributes():
    runs = []
    for base in oarlock.torch.AdamW, torch.optim.AdamW:

        class Averaging(base):
            def __init__(self, params, share):
                super().__init__(params, lr=0.1)
                self._step_supports_amp_scaling = False
                self.share = share

            def __getstate__(self):
                return vars(self)

            def __setstate__(self, state):
                super().__setstate__(state)
                for group in self.param_groups:
                    group["lr"] /= 2

            @torch.no_grad()
            def step(self):
                super().step()
                for parameter, entry in self.state.items():
                    entry["mean"] = entry.get("mean", 0) * self.share + parameter

        model = mlp()
        optimizer = Averaging(model.parameters(), 0.5)
        train(model, optimizer, 2)
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        model, optimizer = copy.deepcopy((model, optimizer))
        runs.append((train(model, optimizer, 2), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*runs, **TOLERANCE)


def test_a_load_that_a_subclass_refuses_changes_nothing():
    class Refusing(oarlock.torch.AdamW):
        def __setstate__(self, state):
            super().__setstate__(state)
            raise KeyError("mean")

    model = mlp()
    optimizer = Refusing(model.parameters(), 0.25)
    with pytest.raises(KeyError, match="mean"):
        optimizer.load_state_dict(torch.optim.AdamW(model.parameters()).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.25


def test_a_subclass_with_its_own_step_is_never_shown_scaled_gradients():
    assert not Noting(mlp(torch.float16).parameters())._step_supports_amp_scaling


@each_front
def test_an_entry_that_has_only_the_programs_keys_is_loaded(make):
    model = mlp()
    optimizer = make(model.parameters(), lr=0.01)
    optimizer.state[model[0].bias]["age"] = 4
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    train(model, optimizer, 1)
    entry = optimizer.state[model[0].bias]
    assert (entry["age"], entry["step"]) == (4, 1)


@each_front
def test_torch_saves_the_optimizer_itself(make):
    model = mlp()
    optimizer = make(model.parameters(), lr=0.01)
    train(model, optimizer, 2, lr_scheduler.ExponentialLR(optimizer, 0.5))
    file = io.BytesIO()
    torch.save((model, optimizer), file)
    file.seek(0)
    twin, loaded = torch.load(file, weights_only=False)
    assert type(loaded) is type(optimizer)
    torch.testing.assert_close(train(twin, loaded, 2), train(model, optimizer, 2), rtol=0, atol=0)


def test_signatures_are_torchs():
    optimizer = oarlock.torch.AdamW(mlp().parameters())
    theirs = torch.optim.AdamW(mlp().parameters())
    assert optimizer.defaults == theirs.defaults
    for name in "__init__", "step", "zero_grad", "add_param_group", "load_state_dict":
        ours, expected = (
            list(inspect.signature(getattr(each, name)).parameters) for each in (optimizer, theirs)
        )
        assert ours[: len(expected)] == expected
    assert list(inspect.signature(TorchOptimizer).parameters) == ["optimizer"]


def test_a_parameter_that_cannot_be_stepped_waits_until_it_has_a_gradient():
    runs = []
    for module in oarlock.torch, torch.optim:
        model = mlp()
        lazy = torch.nn.LazyLinear(2, dtype=torch.float64)
        others = [
            torch.nn.Parameter(torch.empty(3, device="meta")),
            torch.nn.Parameter(torch.ones(3).to(torch.float8_e4m3fn), requires_grad=False),
            torch.nn.Parameter(torch.ones(3, dtype=torch.int8), requires_grad=False),
        ]
        optimizer = module.AdamW([*others, *lazy.parameters(), *model.parameters()], 0.1)
        optimizer.load_state_dict(optimizer.state_dict())  # as accelerate's `prepare` does
        train(model, optimizer, 2)
        converted = others[-1]
        converted.data = converted.data.double()
        lazy(converted.requires_grad_()).sum().backward()
        runs.append((train(model, optimizer, 2), lazy.state_dict(), converted))
    torch.testing.assert_close(*runs, **TOLERANCE)


@each_front
def test_tied_and_channels_last_parameters_behave_as_under_torch(make):
    runs = []
    for build in make, torch.optim.AdamW:
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Conv2d(3, 3, 2) for _ in range(2))).double()
        model[1].weight = model[0].weight
        optimizer = build(model.parameters(), lr=0.1)
        for layout in torch.channels_last, torch.contiguous_format, torch.channels_last:
            model.to(memory_format=layout)
            optimizer.zero_grad()
            model(torch.randn(1, 3, 4, 4, dtype=torch.float64)).square().sum().backward()
            optimizer.step()
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        runs.append((model.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*runs, **TOLERANCE)


def test_a_parameter_that_leaves_a_group_leaves_its_options():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = oarlock.torch.Adam([weight], 1.0, eps=1.0)
    plain_group = dict(optimizer.param_groups[0])
    optimizer.param_groups[0]["grad_clip"] = ol.nn.ClipGradByValue(0.25)
    optimizer.step()
    optimizer.param_groups = [plain_group, plain_group | {"params": []}]
    weight.grad = torch.ones(1)
    optimizer.step()
    assert weight.item() == pytest.approx(-0.5)


def test_a_group_cannot_choose_to_offload():
    with pytest.raises(ValueError, match="give it to the constructor"):
        oarlock.torch.AdamW([{"params": mlp().parameters(), "offload": True}])


@each_front
def test_a_change_of_options_that_is_interrupted_may_be_taken_back(make):
    def program(model, optimizer):
        if type(optimizer) is torch.optim.AdamW:
            return
        optimizer.param_groups[0].update(lr=0.5, betas=(0.1, 0.2))
        interrupt = mock.patch.object(
            optimizer._core._stepper, "change_numbers", side_effect=KeyboardInterrupt
        )
        with interrupt, pytest.raises(KeyboardInterrupt):
            optimizer.step()
        optimizer.param_groups[0].update(lr=0.01, betas=(0.9, 0.999))

    assert_same_runs(make, program)


@each_front
def test_a_signals_handler_saves_the_state_that_goes_with_the_weights(make):
    model = mlp()
    optimizer = make(model.parameters(), lr=0.01)
    optimizer.step()
    saved = []
    old = signal.signal(signal.SIGUSR1, lambda *_: saved.append(optimizer.state_dict()))
    adapter = optimizer._core._stepper.adapter
    send = mock.patch.object(
        adapter, "written", wraps=lambda _: signal.raise_signal(signal.SIGUSR1)
    )
    try:
        with send:
            train(model, optimizer, 1)
    finally:
        signal.signal(signal.SIGUSR1, old)
    assert [entry["step"] for entry in saved[0]["state"].values()] == [1] * 4


@each_front
def test_state_is_whole_after_a_warning_that_is_an_error(make):
    model = mlp()
    optimizer = make(model.parameters(), lr=0.01)
    loss_of(model).backward()
    model[2].bias.grad.fill_(torch.nan)
    with pytest.raises(RuntimeWarning, match="not finite"):
        optimizer.step()
    assert optimizer.state[model[0].bias]["step"] == 1
    assert optimizer.state[model[0].bias]["exp_avg"].any()


@each_front
def test_threads_that_share_it_lose_no_step(make):
    model = mlp()
    optimizer = make(model.parameters(), lr=0.01)
    loss_of(model).backward()

    def work(_):
        optimizer.step()
        optimizer.state_dict()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(40)))
    finally:
        sys.setswitchinterval(interval)
    assert [entry["step"] for entry in optimizer.state.values()] == [40] * 4


@each_front
def test_an_optimizer_whose_state_dict_another_has_loaded_carries_on(make):
    def program(model, optimizer):
        twin = copy.deepcopy(model)
        other = make(twin.parameters(), lr=0.5)
        other.load_state_dict(optimizer.state_dict())
        taken = other.state_dict()["state"]
        torch.testing.assert_close(taken, optimizer.state_dict()["state"], rtol=0, atol=0)

    assert_same_runs(make, program)


def test_a_wrapper_under_oarlocks_scheduler_refuses_a_new_groups_own_rate():
    model = mlp()
    optimizer = wrapped(model[0].parameters(), ol.optimizer.lr.StepDecay(0.5, 1))
    with pytest.raises(ValueError, match="a scheduler gives the rate"):
        optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.1})
    optimizer.add_param_group({"params": [], "learning_rate": 0.25})
    optimizer.add_param_group({"params": model[2].parameters(), "learning_rate": 0.5})
    train(model, optimizer, 1)
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.125, 0.25]


def test_a_subclass_of_the_wrapper_is_one_of_torchs_and_has_its_own_arguments():
    class Descent(TorchOptimizer):
        def __init__(self, params, lr):
            super().__init__(ol.optimizer.SGD(lr, params))

    assert issubclass(Descent, torch.optim.Optimizer)
    assert list(inspect.signature(Descent).parameters) == ["params", "lr"]
    twin = copy.deepcopy(Descent(mlp().parameters(), 0.5))
    assert (type(twin), twin.param_groups[0]["lr"]) == (Descent, 0.5)


@each_front
def test_a_step_in_backward_obeys_an_edit_of_state_beside_one_of_an_option(make):
    def program(model, optimizer):
        edit_state_and_an_option(model, optimizer)
        if type(optimizer) is torch.optim.AdamW:
            train(model, optimizer, 1)
            return
        with oarlock.torch.step_in_backward(optimizer):
            loss_of(model).backward()

    assert_same_runs(make, program)


def test_clearing_gradients_may_be_inside_a_compiled_function():
    model = mlp()
    optimizer = ol.optimizer.SGD(0.1, model.parameters())
    loss_of(model).backward()
    torch.compile(lambda: optimizer.clear_grad(), backend="eager")()
    assert all(parameter.grad is None for parameter in model.parameters())
