"""Compact state through `oarlock.torch`, and whatever a program does to it."""

import copy

import pytest
import torch

import oarlock as ol
import oarlock.torch
from oarlock.interop import TorchOptimizer
from tests.peers.test_torch_optimizer import mlp, through_a_file, train

SMALLEST = {"master_bits": 24, "moment_bits": 8}
CLASSES = [
    cls
    for cls in map(vars(oarlock.torch).get, oarlock.torch.__all__)
    if isinstance(cls, type) and cls is not oarlock.torch.LBFGS
]


def wrapped(parameters, lr=0.01, **options):
    return TorchOptimizer(ol.optimizer.AdamW(lr, parameters=parameters, **options))


each_front = pytest.mark.parametrize("make", [oarlock.torch.AdamW, wrapped])


def started(make, dtype=torch.float32, **options):
    model = mlp(dtype)
    model[0].bias.requires_grad_(make is not oarlock.torch.Muon)
    model[-1].bias.requires_grad_(make is not oarlock.torch.Muon)
    optimizer = make([p for p in model.parameters() if p.requires_grad], lr=0.01, **options)
    getattr(optimizer, "train", lambda: None)()
    train(model, optimizer, 3)
    return model, optimizer


def twin_of(model, make, saved, **options):
    twin = copy.deepcopy(model)
    resumed = make([p for p in twin.parameters() if p.requires_grad], lr=0.01, **options)
    resumed.load_state_dict(through_a_file(saved))
    return twin, resumed


@pytest.mark.parametrize("make", [*CLASSES, wrapped], ids=lambda make: make.__name__)
def test_every_class_resumes_exactly_from_the_smallest_state(make):
    model, optimizer = started(make, torch.bfloat16, **SMALLEST)
    twin, resumed = twin_of(model, make, optimizer.state_dict(), **SMALLEST)
    torch.testing.assert_close(train(twin, resumed, 4), train(model, optimizer, 4), rtol=0, atol=0)


@each_front
def test_state_shows_the_small_form_under_keys_of_its_own(make):
    model, optimizer = started(make, torch.bfloat16, ema_decay=0.9, **SMALLEST)
    assert {key: value.dtype for key, value in optimizer.state[model[0].weight].items()} == {
        "step": torch.float64,
        "exp_avg_codes": torch.int8,
        "exp_avg_scales": torch.int32,
        "exp_avg_sq_codes": torch.int8,
        "exp_avg_sq_scales": torch.int32,
        "master_low": torch.int8,
        "ema": torch.float32,
    }


def test_so_torchs_own_optimizer_cannot_take_codes_for_moments():
    model, optimizer = started(oarlock.torch.AdamW, moment_bits=8)
    with pytest.raises(KeyError, match="exp_avg"):
        train(*twin_of(model, torch.optim.AdamW, optimizer.state_dict()), 1)


def moves(model, optimizer):
    before = model[0].weight.detach().clone()
    train(model, optimizer, 1)
    return model[0].weight.detach() - before


@each_front
@pytest.mark.parametrize(("saver", "loader"), [(8, 32), (32, 8), ("torch", 8)])
def test_a_checkpoint_loads_into_another_setting(make, saver, loader):
    if saver == "torch":
        model, optimizer = started(torch.optim.AdamW)
    else:
        model, optimizer = started(make, moment_bits=saver)
    twin, resumed = twin_of(model, make, optimizer.state_dict(), moment_bits=loader)
    expected = moves(model, optimizer)
    tolerance = 0.1 * float(expected.abs().max()) if loader == 8 else 0
    torch.testing.assert_close(moves(twin, resumed), expected, rtol=0, atol=tolerance)
    keys = resumed.state[twin[0].weight].keys()
    assert ("exp_avg_codes" in keys, "exp_avg" in keys) == (loader == 8, loader == 32)


@each_front
def test_an_assigned_moment_is_encoded(make):
    model, optimizer = started(make, moment_bits=8)
    entry = optimizer.state[model[0].weight]
    entry["exp_avg_sq"] = torch.full_like(model[0].weight, 1e12)
    assert moves(model, optimizer).abs().max() < 1e-3
    assert "exp_avg_sq" not in entry


def test_a_group_has_its_own_bits_which_may_change_in_mid_run():
    model = mlp(torch.float32)
    groups = [{"params": model[0].parameters(), "moment_bits": 8}, {"params": [model[-1].weight]}]
    optimizer = oarlock.torch.AdamW(groups)
    train(model, optimizer, 2)
    assert "exp_avg_codes" in optimizer.state[model[0].weight]
    for group, bits in zip(optimizer.param_groups, (32, 8), strict=True):
        group["moment_bits"] = bits
    train(model, optimizer, 1)
    assert list(optimizer.state[model[0].weight]) == ["step", "exp_avg", "exp_avg_sq"]
    assert "exp_avg_codes" in optimizer.state[model[-1].weight]


def test_a_complex_parameter_is_coded_as_pairs():
    weight = torch.zeros(3, dtype=torch.complex64, requires_grad=True)
    optimizer = oarlock.torch.Adam([weight], lr=0.5, moment_bits=8, ema_decay=0.5)
    weight.grad = torch.full_like(weight, 1 - 2j)
    optimizer.step()
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    torch.testing.assert_close(
        optimizer.state[weight]["ema"], torch.full_like(weight, -0.25 + 0.25j)
    )
    assert optimizer.state[weight]["exp_avg_codes"].shape == (3, 2)
