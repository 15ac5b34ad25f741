"""The README's tables of speed, which are written from the recorded results."""

import json
import re
from pathlib import Path

from benchmarks import library

README = Path(__file__).parents[2] / "README.md"
_TABLES = re.compile(r"(?<=<!-- speed -->\n\n).*(?=\n<!-- end of speed -->)", re.DOTALL)
_NAMES = {
    "torch": "PyTorch",
    "paddle": "Paddle",
    "jax": "JAX",
    "deepspeed": "DeepSpeed",
    "numpy": "NumPy",
}
#: Each table's heading, and the words for each of its rows, by the row's name in the results.
HEADLINES = {
    "On two cores of an AMD EPYC": {
        "AdamW, tiny": "AdamW, a tiny model",
        "AdamW, 300 small tensors": "AdamW, 300 small tensors",
        "AdamW, 1M": "AdamW, 1M parameters",
        "AdamW, 25M": "AdamW, 25M parameters, at the memory's limit",
        "AdamW, 25M, bfloat16, 24-bit masters, 8-bit moments": (
            "The same in bfloat16 with 3 bytes of state, against a float32 step"
        ),
        "Adam, lazy_mode, 4096 of 1000000x64": "Lazy sparse Adam, 4,096 of 1M rows",
        "MLP train step, static, 64-128-10, batch 32": "A small perceptron's whole static step",
        "matmul and gradients, float32, 12x1024x1024": "A product of 12 rows, with its gradients",
        "matmul, float32, 1024x768x3072": "A large float32 product",
        "SubsetRandomSampler epoch, 1.3M, arrays": "An epoch of 1.3M shuffled indices, as arrays",
    },
    "On an NVIDIA H200, at commit `8a6e263`": {
        "10 AdamW steps, in PyTorch, 500 small tensors": "AdamW, 500 small tensors in PyTorch",
        "10 AdamW steps, 124M": "AdamW, 124M parameters, at the memory's limit",
    },
}


def updated(text: str, results: Path) -> str:
    """Return the README's text with the tables that some results give."""
    rows = {row["name"]: row for row in json.loads(results.read_text())["rows"]}
    tables = []
    for heading, labels in HEADLINES.items():
        table = f"| {heading} | Speed-up | Fastest peer |\n|---|---|---|\n"
        for name, label in labels.items():
            ratio, peer = rows[name]["ratio"], library(rows[name]["fastest"])
            table += f"| {label} | {ratio:g}\N{MULTIPLICATION SIGN} | {_NAMES.get(peer, peer)} |\n"
        tables.append(table)
    changed, count = _TABLES.subn("\n".join(tables), text)
    if count != 1:
        raise ValueError("the README has lost the comments around its tables of speed")
    return changed
