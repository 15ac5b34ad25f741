"""`oarlock.torch`'s optimizers under loads, schedulers, hooks, subclasses and threads."""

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

import pytest
import torch
from torch.optim import lr_scheduler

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


class Noting(oarlock.torch.AdamW):
    def step(self, closure=None):
        return super().step(closure)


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


def test_clearing_gradients_may_be_inside_a_compiled_function():
    model = mlp()
    optimizer = ol.optimizer.SGD(0.1, model.parameters())
    loss_of(model).backward()
    torch.compile(lambda: optimizer.clear_grad(), backend="eager")()
    assert all(parameter.grad is None for parameter in model.parameters())
