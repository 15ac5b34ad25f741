"""What each way of storing AdamW's state costs in accuracy: ``python -m benchmarks.accuracy``.

Every run takes the same noisy gradients. The error is the distance of its final weights from those
with float32 state, as a share of how far those have moved.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np

import oarlock as ol
from benchmarks import report

RESULTS = Path(__file__).with_suffix(".json")
SIZE, STEPS, RATE = 8192, 3000, 1e-3
#: The standard deviation of the logarithms of the elements' scales.
SPREADS = {"even": 0.5, "uneven": 2.0}


def gradients(spread):
    """Yield gradients whose elements have log-normal scales, each with its own slow swing."""
    random = np.random.default_rng(0)
    scales, phases = random.lognormal(0, spread, SIZE), random.uniform(0, 2 * np.pi, SIZE)
    means = 0.1 * random.standard_normal(SIZE)
    for step in range(STEPS):
        if step % 50 == 0:
            sizes = np.float32(1e-2 * scales * np.exp(np.sin(step / 300 + phases)))
        yield sizes * np.float32(means + random.standard_normal(SIZE, np.float32))


def ours(spread, dtype=ol.float32, **options):
    weight = np.zeros(SIZE, dtype)
    optimizer = ol.optimizer.AdamW(RATE, parameters=[weight], **options)
    for gradient in gradients(spread):
        optimizer.apply_gradients([(weight, gradient)])
    return weight.astype(np.float32)


def in_torch(cls, spread):
    import torch

    weight = torch.zeros(SIZE, requires_grad=True)
    optimizer = cls([weight], lr=RATE, weight_decay=0.01)
    for gradient in gradients(spread):
        weight.grad = torch.from_numpy(gradient)
        optimizer.step()
    return weight.detach().numpy()


def error(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def main():
    import bitsandbytes.optim
    import torchao.optim

    narrow = partial(ours, dtype=ol.bfloat16)
    runs = {
        "float32, moment_bits=16": partial(ours, moment_bits=16),
        "float32, moment_bits=8": partial(ours, moment_bits=8),
        "bfloat16": narrow,
        "bfloat16, master_bits=24": partial(narrow, master_bits=24),
        "bfloat16, multi_precision=False": partial(narrow, multi_precision=False),
        "bfloat16, moment_bits=8": partial(narrow, moment_bits=8),
        "bfloat16, master_bits=24, moment_bits=8": partial(narrow, master_bits=24, moment_bits=8),
        "bitsandbytes": partial(in_torch, bitsandbytes.optim.AdamW8bit),
        "torchao": partial(in_torch, torchao.optim.AdamW8bit),
    }
    exact = {name: ours(spread) for name, spread in SPREADS.items()}
    errors = {}
    for label, run in runs.items():
        errors[label] = {
            name: round(error(run(spread), exact[name]), 4) for name, spread in SPREADS.items()
        }
        print(label, errors[label], flush=True)
    results = {"steps": STEPS, "size": SIZE, "errors": errors, "machine": report.machine()}
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
