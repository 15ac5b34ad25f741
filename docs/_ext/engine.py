"""The picture of a step, drawn from the engine's own schedules."""

import numpy as np
from sphinx.application import Sphinx

import oarlock as ol
from docs._ext.fragments import Page, add_fragment, figure, say
from oarlock._engine import schedule

_NAMES = ("MAP", "REDUCE", "EACH", "TRANSFORM", "FOLD", "TOTAL", "GUARD", "COEFFICIENTS", "COMMIT")
_OPERATIONS = {getattr(schedule, name): name for name in _NAMES}
_STYLES = {"MAP": "pass", "REDUCE": "pass", "EACH": "pass", "TRANSFORM": "python"}


def _box(text: str, style: str) -> str:
    return f'<span class="{style}">{text}</span>'


def _row(label: str, cls: type[ol.optimizer.Optimizer], *, guarded: bool) -> str:
    (record,) = cls(parameters=[np.zeros((2, 2))])._stepper.records
    entries = schedule.Schedule([record.update.rule], guarded).entries
    names = [_OPERATIONS[entry.operation] for entry in entries]
    boxes = "".join(_box(name, _STYLES.get(name, "numbers")) for name in names)
    return f"<b>{label}</b><div>{boxes}</div>"


def step_schedules(page: Page) -> str:
    rows = [
        _row("AdamW", ol.optimizer.AdamW, guarded=False),
        _row(say("AdamW, clipped by norm"), ol.optimizer.AdamW, guarded=True),
        _row("Lamb", ol.optimizer.Lamb, guarded=False),
        _row("Muon", ol.optimizer.Muon, guarded=False),
    ]
    caption = say(
        "Four schedules, from left to right. {passes} visit every element, {numbers} handle a few "
        "numbers for each parameter, and {python} call Python. Nothing changes before {commit}.",
        passes=_box(say("Passes"), "pass"),
        numbers=_box(say("scalar entries"), "numbers"),
        python=_box(say("transforms"), "python"),
        commit="<code>COMMIT</code>",
    )
    drawing = f'<div class="phases">{"".join(rows)}</div>'
    return f'<div class="schedules">{figure(drawing, caption)}</div>'


def setup(app: Sphinx) -> None:
    add_fragment(app, step_schedules)
