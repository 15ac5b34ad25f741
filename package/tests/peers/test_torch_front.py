"""Whatever a program does to one of `oarlock.torch`'s optimizers, beside the same on torch's."""

import collections
import copy
import gc
import pickle
import weakref

import pytest
import torch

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


@pytest.mark.parametrize(
    "options", [{}, {"multi_precision": False, "use_lowprecision_moment": True}]
)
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
        (lambda saved: saved["state"][3].update(exp_avg=torch.ones(7)), r"has shape \[7\]"),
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
