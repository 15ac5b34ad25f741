"""Train a language model with full and with small state: ``python -m benchmarks.language``.

The model is a small transformer over bytes. The text is the English of Python's language reference,
which the standard library carries for ``help()``. A seed gives both settings the same first weights
and the same batches. Activations are float32 in both, so they differ only in what is stored: the
weights, their gradients and the optimizer's state.
"""

import argparse
import json
import math
import multiprocessing
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

import oarlock as ol
import oarlock.torch
from benchmarks import report

RESULTS = Path(__file__).with_suffix(".json")
SETTINGS = {
    "float32": (torch.float32, {}),
    "smallest": (torch.bfloat16, {"master_bits": 24, "moment_bits": 8}),
}
SEEDS = (0, 1, 2)
WIDTH = 64
LAYERS = 2
HEADS = 4
CONTEXT = 64
BATCH = 16
RATE = 5e-3
#: The points of a curve, each the mean training loss since the one before.
POINTS = 40
#: One paragraph in so many is held out.
HELD_OUT = 10


def texts():
    """Return the bytes to train on and those held out. Topics overlap, so repeats are dropped."""
    found = (" ".join(part.split()) for key in sorted(topics) for part in topics[key].split("\n\n"))
    paragraphs = [paragraph for paragraph in dict.fromkeys(found) if paragraph]
    trained = [each for number, each in enumerate(paragraphs) if number % HELD_OUT]
    parts = trained, paragraphs[::HELD_OUT]
    return [torch.tensor(list("\n".join(part).encode())) for part in parts]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        query, key, value = self.attention(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return x + self.perceptron(x)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes = nn.Parameter(0.1 * torch.randn(256, WIDTH))
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, WIDTH))
        blocks = (Block() for _ in range(LAYERS))
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens):
        return self.layers(functional.embedding(tokens, self.bytes) + self.positions)


def loss_of(model, windows):
    """Return the cross-entropy of each window's next bytes, in nats."""
    weights = {name: weight.float() for name, weight in model.named_parameters()}
    logits = torch.func.functional_call(model, weights, windows[:, :-1])
    return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def run(setting, seed, steps):
    """Train one model on one core, and return its row of the results."""
    torch.set_num_threads(1)
    ol.set_num_threads(1)
    trained, held_out = texts()
    dtype, options = SETTINGS[setting]
    torch.manual_seed(seed)
    model = Transformer().to(dtype)
    clip = ol.nn.ClipGradByGlobalNorm(1.0)
    optimizer = oarlock.torch.AdamW(model.parameters(), RATE, grad_clip=clip, **options)

    def rate_factor(step):  # a warm-up over a twentieth of the run, and a cosine decay
        return min(1, 20 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
    windows = trained.unfold(0, CONTEXT + 1, 1)
    losses = []
    for starts in torch.randint(len(windows), (steps, BATCH)):
        optimizer.zero_grad()
        loss = loss_of(model, windows[starts])
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    with torch.no_grad():
        final = loss_of(model, held_out.unfold(0, CONTEXT + 1, CONTEXT)).item()
    print(f"{setting}, seed {seed}: held-out loss {final:.4f}", flush=True)
    stride = math.ceil(steps / POINTS)
    curve = [
        [min(start + stride, steps), round(statistics.fmean(losses[start : start + stride]), 4)]
        for start in range(0, steps, stride)
    ]
    return {"setting": setting, "seed": seed, "held_out_loss": round(final, 4), "curve": curve}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--output", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    jobs = [(setting, seed, arguments.steps) for seed in SEEDS for setting in SETTINGS]
    with multiprocessing.get_context("spawn").Pool(min(len(jobs), ol.get_num_threads())) as pool:
        runs = pool.starmap(run, jobs, chunksize=1)
    trained, held_out = texts()
    results = {
        "steps": arguments.steps,
        "parameters": sum(weight.numel() for weight in Transformer().parameters()),
        "trained_bytes": len(trained),
        "held_out_bytes": len(held_out),
        "machine": report.machine(),
        "runs": runs,
    }
    arguments.output.write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
