"""Whatever a program does to one of `oarlock.torch`'s optimizers, beside the same on torch's."""

import collections
import copy

import numpy as np
import pytest
import torch
from torch.optim import swa_utils

from tests.peers.test_torch_front import assert_same_runs, each_front
from tests.peers.test_torch_optimizer import loss_of, through_a_file, train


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
