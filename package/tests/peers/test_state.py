"""State from PyTorch, Paddle and the released version goes where it belongs, or is refused."""

import numpy as np
import paddle
import pytest
import torch

import oarlock as ol
from tests.optimizer.common import assert_identical
from tests.released import runs


@pytest.mark.parametrize("name", runs.TORCH_RUNS)
def test_a_released_torch_optimizers_run_continues(name):
    runs.assert_continues(*runs.resumed(name, runs.TORCH_RUNS[name]))


def torch_state(cls, **options):
    weight = torch.ones(2, 2, requires_grad=True)
    optimizer = cls([weight], **options)
    weight.sum().backward()
    optimizer.step()
    return weight, optimizer.state_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"betas": (0.9, 0.95)}, "beta2 was 0.95 and is 0.999$"),
        ({"eps": 1e-6}, "epsilon was 1e-06"),
        ({"weight_decay": 0.1}, "weight_decay was 0.1"),
    ],
)
def test_a_setting_of_torchs_that_differs_is_named(options, message):
    weight, state = torch_state(torch.optim.AdamW, **options)
    with pytest.warns(UserWarning, match=message):
        ol.optimizer.AdamW(parameters=[weight]).set_state_dict(state)
    wrapped = ol.interop.TorchOptimizer(ol.optimizer.AdamW(parameters=[weight]))
    wrapped.load_state_dict(state)  # this takes the settings, so it has nothing to warn of
    assert wrapped.param_groups[0].items() >= options.items()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("Adam", "Lamb"),
        ("Adam", "RAdam"),
        ("Adam", "NAdam"),
        ("RAdam", "Adam"),
        ("Muon", "Momentum"),
    ],
)
@pytest.mark.parametrize("wrapped", [False, True])
def test_torchs_state_with_the_same_slots_is_refused_by_another_kind(theirs, ours, wrapped):
    weight, state = torch_state(getattr(torch.optim, theirs))
    optimizer = getattr(ol.optimizer, ours)(parameters=[weight])
    load = (
        ol.interop.TorchOptimizer(optimizer).load_state_dict
        if wrapped
        else optimizer.set_state_dict
    )
    with pytest.raises(ValueError, match="saved by"):
        load(state)


def test_a_wrapped_optimizers_state_says_whose_it_is():
    def wrap(cls, **options):
        return ol.interop.TorchOptimizer(cls(0.1, parameters=[torch.ones(2)], **options))

    with pytest.raises(ValueError, match="saved by Lion"):
        wrap(ol.optimizer.Adagrad).load_state_dict(wrap(ol.optimizer.Lion).state_dict())
    with pytest.warns(UserWarning, match="rho was 0.5 and is 0.95$"):
        wrap(ol.optimizer.RMSProp).load_state_dict(
            wrap(ol.optimizer.RMSProp, rho=0.5, epsilon=0.5).state_dict()
        )


def test_a_wrapped_lamb_shows_and_follows_its_decay():
    weight = torch.ones(2, requires_grad=True)
    optimizer = ol.interop.TorchOptimizer(ol.optimizer.Lamb(0.1, 0.5, parameters=[weight]))
    assert optimizer.param_groups[0]["weight_decay"] == 0.5
    optimizer.param_groups[0]["weight_decay"] = 0.0
    weight.grad = torch.zeros(2)
    optimizer.step()
    assert weight.tolist() == [1, 1]


def two_layers():
    return paddle.nn.Sequential(paddle.nn.Linear(3, 3), paddle.nn.Linear(3, 3))


def unfrozen_late():
    """Return Paddle's state, whose first layer comes last, and the first moments in model order."""
    model = two_layers()
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    for frozen in True, False:
        for parameter in model[0].parameters():
            parameter.stop_gradient = frozen
        model(paddle.rand([4, 3])).square().sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    state = optimizer.state_dict()
    return state, [state[f"{p.name}_moment1_0"].numpy() for p in model.parameters()]


def test_each_of_paddles_layers_gets_its_own_moments_in_a_rebuilt_model():
    state, moments = unfrozen_late()
    optimizer = ol.optimizer.Adam(parameters=two_layers().named_parameters())
    optimizer.set_state_dict(state)
    loaded = optimizer.state_dict()["state"].values()
    assert_identical([each["moment1"] for each in loaded], moments)
    assert [each["step"] for each in loaded] == [1, 1, 2, 2]


def test_arrays_that_have_only_a_position_refuse_that_state():
    state, moments = unfrozen_late()
    with pytest.raises(ValueError, match="neither by name nor by position"):
        ol.optimizer.Adam(parameters=list(map(np.zeros_like, moments))).set_state_dict(state)


def test_paddles_adam_state_is_refused_by_another_kind():
    with pytest.raises(ValueError, match="saved by Adam"):
        ol.optimizer.RAdam(parameters=two_layers().parameters()).set_state_dict(unfrozen_late()[0])
