"""Stepping each parameter during the backward pass."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import oarlock as ol
import oarlock.torch
from oarlock.interop import TorchOptimizer
from tests.optimizer.staged import Distance
from tests.peers.test_torch_edits import edit_state_and_an_option
from tests.peers.test_torch_front import Noting, assert_same_runs, each_front
from tests.peers.test_torch_optimizer import TOLERANCE, loss_of, mlp, train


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
