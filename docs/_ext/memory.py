"""The memory that each way of storing AdamW's state takes, and its recorded error."""

import ast
import json

import numpy as np
from sphinx.application import Sphinx

import oarlock as ol
from benchmarks import accuracy
from docs._ext.fragments import Page, add_fragment, figure, say, table

#: The error of these is that of a peer, whose memory is not measured here.
PEERS = ("bitsandbytes", "torchao")


def _state_bytes(dtype: str, options: list[str]) -> float:
    """Return the bytes of state for each weight of a large matrix."""
    pairs = (option.split("=") for option in options)
    keywords = {name: ast.literal_eval(value) for name, value in pairs}
    weight = np.zeros((1024, 1024), getattr(ol, dtype))
    optimizer = ol.optimizer.AdamW(parameters={"weight": weight}, **keywords)
    optimizer.state_of("weight")["step"] = 0  # which makes the arrays
    state = optimizer.state_dict(copy=False)["state"]["weight"]
    return sum(np.asarray(value).nbytes for value in state.values()) / weight.size


def memory_table(page: Page) -> str:
    results = json.loads(accuracy.RESULTS.read_text("utf-8"))
    errors = {"float32": dict.fromkeys(accuracy.SPREADS, 0)} | results["errors"]
    rows = []
    for label, found in errors.items():
        dtype, *options = label.split(", ")
        if label in PEERS:
            cells = ["float32", f"{label} <code>AdamW8bit</code>", ""]
        else:
            shown = ", ".join(f"<code>{option}</code>" for option in options)
            cells = [dtype, shown or say("The defaults"), f"{_state_bytes(dtype, options):.3g}"]
        rows.append(cells + [f"{found[name]:.2g}" for name in accuracy.SPREADS])
    head = [
        say("Type of the weights"),
        say("Options of AdamW"),
        say("State bytes"),
        say("Error with even scales"),
        say("Error with uneven scales"),
    ]
    caption = say(
        "State bytes are per weight. The error is the distance of the weights from those of the "
        "first row, as a share of how far those have moved, after {steps} steps on the same noisy "
        "gradients. The elements' scales are log-normal, with a sigma of {even} or {uneven}. "
        "Recorded by {command}.",
        steps=f"{results['steps']:,}",
        command="<code>python -m benchmarks.accuracy</code>",
        **accuracy.SPREADS,
    )
    return figure(table(head, rows), caption)


def setup(app: Sphinx) -> None:
    add_fragment(app, memory_table)
