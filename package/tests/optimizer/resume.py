"""Runs of every optimizer that a new process takes over: ``python -m ... folder``."""

import sys
from pathlib import Path

import numpy as np

import oarlock as ol
from tests.optimizer.common import OPTIMIZERS, normal, train

SETUPS = {
    "float32": (ol.float32, {}),
    "master": (ol.bfloat16, {}),
    "stochastic": (ol.bfloat16, {"multi_precision": False, "use_lowprecision_moment": True}),
}
RUNS = [(cls, setup) for cls in OPTIMIZERS for setup in SETUPS]


class Run:
    def __init__(self, cls, setup):
        dtype, options = SETUPS[setup]
        self.name = f"{cls.__name__}-{setup}"
        self.weights = normal([(5, 7), (33,)], 0, dtype)
        self.scheduler = ol.optimizer.lr.ExponentialDecay(0.01, 0.9)
        self.optimizer = cls(self.scheduler, parameters=self.weights, **options)

    def advance(self, steps):
        for step in steps:
            train(self.optimizer, self.weights, [step])
            self.scheduler.step()
        return {"weights": self.weights, "optimizer": self.optimizer.state_dict()}


if __name__ == "__main__":
    for run in (Run(*choice) for choice in RUNS):
        path = Path(sys.argv[1], run.name)
        saved = ol.load(path)
        run.optimizer.set_state_dict(saved["optimizer"])
        for weight, value in zip(run.weights, saved["weights"], strict=True):
            weight[...] = np.asarray(value)
        ol.save(run.advance(range(3, 7)), path)
