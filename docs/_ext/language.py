"""Show the recorded runs of ``benchmarks.language``: their curves, and their final losses."""

import json
import math
import statistics
from html import escape
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx

import benchmarks
from docs._ext import charts
from docs._ext.fragments import Page, add_fragment, figure, say, table
from docs._ext.messages import translate

RESULTS = Path(benchmarks.__file__).with_name("language.json")
STYLES = {"float32": "color0", "smallest": "color1 dashed"}


def _key(setting: str) -> str:
    labels = {
        "float32": say("float32 weights and state"),
        "smallest": say("bfloat16 weights, 24-bit master, 8-bit moments"),
    }
    return f'<span class="key {STYLES[setting]}">{labels[setting]}</span>'


def _curves(runs: list[dict[str, Any]], steps: int) -> str:
    losses = [loss for run in runs for _, loss in run["curve"]]
    low, high = math.floor(min(losses)), math.ceil(max(losses))
    frame = charts.Frame(46, 30, 340, 140, (0, steps), (low, high))
    label = translate("Training loss")
    parts = [
        charts.text(0, 13, label, "start"),
        charts.text(frame.x(steps / 2), 208, translate("Steps taken")),
    ]
    for level in range(low, high + 1):
        parts.append(frame.line(frame.x_range, (level, level), "grid"))
        parts.append(charts.text(40, frame.y(level) + 4, str(level), "end"))
    for quarter in range(5):
        step = steps * quarter // 4
        parts.append(charts.text(frame.x(step), 188, str(step)))
    for run in runs:
        line = frame.line(*zip(*run["curve"], strict=True), "data")
        parts.append(f'<g class="{STYLES[run["setting"]]}">{line}</g>')
    return charts.svg(400, 214, label, parts)


def _final_losses(runs: list[dict[str, Any]]) -> str:
    seeds = dict.fromkeys(run["seed"] for run in runs)
    head = [say("Held-out loss"), *(say("Seed {seed}", seed=seed) for seed in seeds)]
    rows = []
    for setting in STYLES:
        losses = [run["held_out_loss"] for run in runs if run["setting"] == setting]
        numbers = *losses, statistics.fmean(losses), max(losses) - min(losses)
        rows.append([_key(setting), *(f"{number:.4f}" for number in numbers)])
    return table([*head, say("Mean of the seeds"), say("Range of the seeds")], rows)


def language_model(page: Page) -> str:
    results = json.loads(RESULTS.read_text("utf-8"))
    runs, steps = results["runs"], results["steps"]
    caption = say(
        "A transformer of {parameters} weights, trained by AdamW for {steps} steps on the text of "
        "Python's language reference. Losses are in nats per byte, and activations are float32 in "
        "both settings. Recorded by {command} on {cpu}.",
        parameters=f"{results['parameters']:,}",
        steps=f"{steps:,}",
        command="<code>python -m benchmarks.language</code>",
        cpu=escape(results["machine"]["cpu"]),
    )
    keys = " ".join(map(_key, STYLES))
    return figure(_curves(runs, steps), keys) + figure(_final_losses(runs), caption)


def setup(app: Sphinx) -> None:
    add_fragment(app, language_model)
