"""Short runs that use only what version 0.1.0 documents, and the script that recorded them.

To record, put that version first on the path and run this file. Each run is saved halfway, beside
the values with which that version went on.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import oarlock as ol

FOLDER = Path(__file__).parent
OPTIMIZERS = {
    "ASGD": {"batch_num": 2},
    "Adadelta": {},
    "Adagrad": {},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "Adamax": {},
    "Lamb": {},
    "Lion": {},
    "Momentum": {},
    "Muon": {"ns_dtype": "float64"},
    "NAdam": {},
    "RAdam": {},
    "RMSProp": {"centered": True, "momentum": 0.5},
    "Rprop": {},
    "SGD": {},
}


def wave(shape, phase):
    return np.sin(np.arange(np.prod(shape)) * 1.7 + phase).reshape(shape)


class Training:
    """An optimizer on a float64 matrix and a bfloat16 vector, under a nested scheduler."""

    def __init__(self, name, shape=(3, 2), **options):
        self.weights = {"w": wave(shape, 0), "b": wave([3], 1).astype(ol.bfloat16)}
        schedule = ol.optimizer.lr.CosineAnnealingDecay(0.1, 10)
        self.scheduler = ol.optimizer.lr.LinearWarmup(schedule, 2, 0.01, 0.1)
        rate = 0.01 if name == "Rprop" else self.scheduler
        self.owner = getattr(ol.optimizer, name)(rate, parameters=self.weights, **options)

    def advance(self, steps):
        for step in steps:
            self.owner.apply_gradients((w, wave(w.shape, step)) for w in self.weights.values())
            self.scheduler.step()
        return self.weights


class Curvature:
    def __init__(self):
        self.weights = {"x": np.array([-1.2, 1.0])}
        self.x = ol.Parameter(self.weights["x"])
        self.owner = ol.optimizer.LBFGS(0.5, 2, history_size=3, parameters=[self.x])

    def closure(self):
        loss = 10 * (self.x[1] - self.x[0] ** 2) ** 2 + (1 - self.x[0]) ** 2
        loss.backward()
        return loss

    def advance(self, steps):
        for _ in steps:
            self.owner.step(self.closure)
        return self.weights


class Sampling:
    def __init__(self, owner):
        self.weights, self.owner = {}, owner

    def advance(self, steps):
        return {"indices": np.array([each for _, each in zip(steps, self.owner, strict=False)])}


class Scaling:
    def __init__(self):
        self.weights = {"w": np.ones(1, np.float32)}
        self.w = ol.Parameter(self.weights["w"])
        self.optimizer = ol.optimizer.SGD(0.125, [self.w])
        self.owner = ol.amp.GradScaler(init_loss_scaling=8, incr_every_n_steps=2)

    def advance(self, steps):
        for _ in steps:
            self.owner.scale((self.w * self.w).sum()).backward()
            self.owner.step(self.optimizer)
            self.owner.update()
            self.optimizer.clear_grad()
        return self.weights | {"scale": np.array(self.owner.state_dict()["scale"])}


class Plateau:
    def __init__(self):
        self.weights, self.owner = {}, ol.optimizer.lr.ReduceOnPlateau(1.0, patience=1)

    def advance(self, steps):
        for _ in steps:
            self.owner.step(1.0)
        return {"rate": np.array(self.owner())}


class InTorch:
    def __init__(self, name):
        import torch

        self.weights = {"w": wave((3, 2), 0)}
        self.w = torch.from_numpy(self.weights["w"]).requires_grad_()
        optimizer = getattr(ol.optimizer, name)(0.1, parameters={"w": self.w})
        self.owner = ol.interop.TorchOptimizer(optimizer)

    def advance(self, steps):
        for _ in steps:
            self.owner.zero_grad()
            self.w.sin().sum().backward()
            self.owner.step()
            self.owner.param_groups[0]["lr"] *= 0.5
        return self.weights


RUNS = {name: lambda name=name: Training(name, **OPTIMIZERS[name]) for name in OPTIMIZERS} | {
    "LBFGS": Curvature,
    "sampler": lambda: Sampling(ol.io.RandomSampler(range(12), generator=5)),
    "ranks": lambda: Sampling(ol.io.DistributedBatchSampler(range(40), 2, 2, 1, True)),
    "scaler": Scaling,
    "plateau": Plateau,
}
PICKLED = {
    "sequence": lambda: ol.io.SequenceSampler(range(6)),
    "random": lambda: ol.io.RandomSampler(range(6)),
    "subset": lambda: ol.io.SubsetRandomSampler([3, 1, 4, 9]),
    "weighted": lambda: ol.io.WeightedRandomSampler([1, 2, 3], 6),
    "batches": lambda: ol.io.BatchSampler(range(6), shuffle=True, batch_size=2),
    "ranks": lambda: ol.io.DistributedBatchSampler(range(12), 2, 2, 1, True),
}
KERNEL = {"Muon kernel": lambda **options: Training("Muon", (4, 2, 3), **options)}
TORCH_RUNS = {f"torch {name}": lambda name=name: InTorch(name) for name in ("AdamW", "Lamb")}


def resumed(name, make):
    """Return a new run that has loaded a recorded one, and the values that it should go on to."""
    saved, run = ol.load(FOLDER / "0.1.0.safetensors")[name], make()
    for key, weight in run.weights.items():
        weight[...] = saved["weights"][key]
    load = getattr(run.owner, "set_state_dict", None) or run.owner.load_state_dict
    load(saved["state"])
    return run, saved["later"]


def assert_continues(run, later):
    for key, found in run.advance(range(3, 6)).items():
        # Another processor or release may round the last bits of a float64 in its own way.
        np.testing.assert_allclose(found.astype(float), later[key].astype(float), rtol=1e-12)


if __name__ == "__main__":
    if "kind" in ol.optimizer.SGD(parameters=[np.ones(1)]).state_dict():
        sys.exit("this is not version 0.1.0")
    recorded = {}
    for name, make in (RUNS | KERNEL | TORCH_RUNS).items():
        run = make()
        run.advance(range(3))
        weights = {key: weight.copy() for key, weight in run.weights.items()}
        recorded[name] = {"weights": weights, "state": run.owner.state_dict()}
        recorded[name]["later"] = run.advance(range(3, 6))
        if isinstance(run, Sampling):  # its second pass began anew, so read on from the state
            (twin := make()).owner.set_state_dict(recorded[name]["state"])
            recorded[name]["later"] = twin.advance(range(3, 6))
    ol.seed(0)
    for name, make in PICKLED.items():
        next(running := iter(sampler := make()))
        content = np.frombuffer(pickle.dumps(sampler), np.uint8)
        recorded[f"pickled {name}"] = {"pickle": content, "later": [list(running), list(sampler)]}
    ol.save(recorded, FOLDER / "0.1.0.safetensors")
