"""Work on one of 3,000 parameters of 64x16, under AdamW. PyTorch's optimizer is fused."""

from functools import partial

import numpy as np

from benchmarks import Workload

COUNT, SHAPE, CHOSEN = 3000, (64, 16), 1500


def arrays(count=COUNT):
    return list(np.random.default_rng(0).standard_normal((count, *SHAPE), np.float32))


class Ours:
    def __init__(self):
        import oarlock as ol

        self.weights, (self.gradient,) = arrays(), arrays(1)
        self.optimizer = ol.optimizer.AdamW(parameters=self.weights)
        self.optimizer.apply_gradients([(weight, self.gradient) for weight in self.weights])
        self.weight = self.weights[CHOSEN]
        self.rows = np.arange(SHAPE[0])[::-1]

    def step(self):
        self.optimizer.apply_gradients([(self.weight, self.gradient)])

    def edit(self):
        self.optimizer.state_of(self.weight)["moment1"][0] = 0
        self.step()

    def replace(self):
        old, self.weight = self.weight, self.weight[self.rows]
        self.optimizer.replace_parameter(old, self.weight, rows=self.rows)
        self.step()

    def add(self):
        self.weight = self.gradient.copy()
        self.optimizer.add_param_group({"params": self.weight})
        self.step()

    def view(self):
        self.optimizer.state_dict(copy=False)


class Theirs:
    def __init__(self):
        import torch

        self.torch = torch
        self.weights = [torch.from_numpy(each).requires_grad_() for each in arrays()]
        self.gradient = torch.from_numpy(arrays(1)[0])
        self.optimizer = torch.optim.AdamW(self.weights, fused=True)
        for weight in self.weights:
            weight.grad = self.gradient
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.weight = self.weights[CHOSEN]
        self.rows = torch.arange(SHAPE[0]).flip(0)

    def step(self):
        self.weight.grad = self.gradient
        self.optimizer.step()
        self.weight.grad = None

    def edit(self):
        self.optimizer.state[self.weight]["exp_avg"][0] = 0
        self.step()

    def replace(self):
        state = self.optimizer.state.pop(self.weight)
        self.weight = self.weight.detach()[self.rows].requires_grad_()
        for key in "exp_avg", "exp_avg_sq":
            state[key] = state[key][self.rows]
        self.optimizer.param_groups[0]["params"][CHOSEN] = self.weight
        self.optimizer.state[self.weight] = state
        self.step()

    def add(self):
        self.weight = self.gradient.clone().requires_grad_()
        self.optimizer.add_param_group({"params": self.weight})
        self.step()

    def view(self):
        self.optimizer.state_dict()


def call(kind, method):
    return getattr(kind(), method)


ROWS = {
    "a step on one parameter": "step",
    "state_of, then a step": "edit",
    "replace_parameter, then a step": "replace",
    "add_param_group, then a step": "add",
    "a state dict with no copy": "view",
}
SETUPS = {"oarlock": partial(call, Ours), "torch fused": partial(call, Theirs)}
WORKLOADS = [Workload(name, SETUPS, (method,)) for name, method in ROWS.items()]
