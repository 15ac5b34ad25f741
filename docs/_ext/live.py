"""Still pictures of schedules and paths, with all that the browser needs to make them live."""

import json
from dataclasses import asdict
from html import escape
from typing import Any

from sphinx.application import Sphinx

from docs._ext import charts, optimizers, problems
from docs._ext.controls import Call, Control, conflicts, controls
from docs._ext.fragments import Page, add_fragment, figure, say
from docs._ext.messages import translate
from doctests import formulas, latex, public, schedules, trees

SCRIPTS = ("trees.js", "controls.js", "live.js")
COLORS = 6  # as many as figures.css has
_CODE = '<div class="highlight"><pre class="{}"></pre></div>'


def _find(short: str) -> public.Name:
    return next(x for x in (*public.optimizers(), *public.schedulers()) if x.short == short)


def _menu(attributes: str, entries: list[str]) -> str:
    options = "".join(f'<option value="{i}">{entry}</option>' for i, entry in enumerate(entries))
    return f"<select {attributes}>{options}</select>"


def _control(control: Control) -> str:
    # Without `autocomplete`, the back button would move a field behind the script's back.
    name = f'name="{control.label}" autocomplete="off"'
    if control.kind == "menu":
        field = _menu(name, [escape(stop.code) for stop in control.stops])
    elif control.kind == "switch":
        field = f'<input type="checkbox" {name}>'
    else:
        field = f'<input type="range" {name} max="{len(control.stops) - 1}">'
        field += '<span class="value" aria-hidden="true"></span>'
    return f'<label class="control"><code>{control.label}</code>{field}</label>'


def _run(call: Call, offered: list[Control]) -> dict[str, Any]:
    """A class's parsed formula and its controls."""
    formula = formulas.printed(call.name)
    scope = formulas.scope_of(call.name, call.keywords)
    reads_past = formulas.reads_past_gradients(formula)
    return {
        "name": call.name.short,
        "path": call.name.path.replace("oarlock", "ol", 1),
        "symbols": {symbol: value for symbol, value in scope.items() if not callable(value)},
        "firstState": formulas.first_state(call.name, scope),
        "program": latex.parse(formula, scope | {"g": []} if reads_past else scope),
        "readsPastGradients": reads_past,
        "controls": [asdict(each) | {"label": each.label} for each in offered],
        "conflicts": list(conflicts(call, offered)),
    }


def _panel(offered: list[Control]) -> str:
    return f'<div class="run">{"".join(map(_control, offered))}</div>'


def _live(data: dict[str, Any], picture: str, panel: str, code: str, still: str, hint: str) -> str:
    """A figure whose caption is ``still`` until its script runs, and then ``hint``."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    # Single quotes around the JSON spare it an entity for each of its double ones.
    attribute = escape(text, quote=False).replace("'", "&#39;")
    return (
        f"""<figure class="live" data-live='{attribute}'><div class="board">{picture}"""
        f'<div class="controls when-live">{panel}</div></div><div class="when-live">{code}</div>'
        f'<figcaption><span class="when-still">{still}</span>'
        f'<span class="when-live">{hint}</span></figcaption></figure>'
    )


def schedule(page: Page, short: str) -> str:
    name = _find(short)
    line = schedules.lines(name)[0]
    rates = schedules.rates(name, line)
    picture = charts.curve(rates, translate("Epoch"), translate("Learning rate"))
    caption = f"<code>{escape(line)}</code>"
    if schedules.follows_a_metric(name):
        caption += " " + say("The metric stops improving at epoch 30.")
    if short in formulas.NOT_EXECUTED:
        return figure(picture, caption)
    call = Call(name, schedules.keywords(line))
    offered = list(controls(call))
    data = {
        "kind": "schedule",
        "epochs": schedules.EPOCHS,
        "frame": asdict(charts.curve_frame(rates)),
        "runs": [_run(call, offered)],
    }
    hint = say("Your browser computes this curve from the formula above.")
    return _live(data, picture, _panel(offered), _CODE.format("call"), caption, hint)


def _problem(problem: problems.Problem) -> dict[str, Any]:
    return {
        "loss": trees.from_python(problem.loss),
        "gradient": [trees.from_python(slope) for slope in problem.gradient],
        "lossCode": problem.loss,
        "gradientCode": problem.gradient,
    }


def _descents(runs: list[dict[str, Any]], paths: str, panel: str, caption: str) -> str:
    data = {
        "kind": "descent",
        "steps": problems.STEPS,
        "start": problems.START,
        "frame": asdict(problems.FRAME),
        "problems": [_problem(each) for each in problems.PROBLEMS],
        "runs": runs,
        "words": {
            "loss": translate("{name}: final loss {loss}"),
            "diverged": translate("{name}: diverges at step {step}"),
            "start": translate("Starting point ({x}, {y}). Move it with the arrow keys."),
        },
    }
    surfaces = [
        f'<g class="surface"{"" if each is problems.VALLEY else " hidden"}>'
        f"{problems.contours(each)}</g>"
        for each in problems.PROBLEMS
    ]
    picture = (
        f'<div class="plane">{problems.picture(translate("Path"), [*surfaces, paths])}'
        '<button class="start when-live"></button></div>'
        '<div class="outcome when-live" role="status"></div>'
    )
    titles = [say(each.title) for each in problems.PROBLEMS]
    menu = _menu('class="problem" autocomplete="off"', titles)
    panel = f'<label class="control">{say("Loss surface")}{menu}</label>{panel}'
    script = f"<summary>{say('The whole script')}</summary>{_CODE.format('script')}"
    hint = say(
        "{steps} steps, which your browser computes from the printed formula. A ring marks a "
        "minimum. Drag the starting point, or move it with the arrow keys.",
        steps=problems.STEPS,
    )
    code = f"{_CODE.format('call')}<details>{script}</details>"
    return _live(data, picture, panel, code, caption, hint)


def _best_call(name: public.Name) -> Call:
    rate, _ = optimizers.best_path(name)
    return Call(name, {"learning_rate": rate})


def _still_caption(details: str) -> str:
    words = say("{steps} steps down Rosenbrock's valley toward the ring.", steps=problems.STEPS)
    return f"{words} {details}"


def descent(page: Page, short: str) -> str:
    call = _best_call(_find(short))
    path = optimizers.draw_path(call.name)
    caption = _still_caption(f"<code>learning_rate={call.keywords['learning_rate']}</code>")
    if short in formulas.NOT_EXECUTED:
        picture = problems.picture(translate("Path"), [problems.contours(problems.VALLEY), path])
        return figure(f'<div class="plane">{picture}</div>', caption)
    offered = list(controls(call))
    return _descents([_run(call, offered)], path, _panel(offered), caption)


def comparison(page: Page, shown: str) -> str:
    """Every optimizer over one picture, at first those whose names ``shown`` joins with commas."""
    first = [_find(short) for short in shown.split(",")]
    others = [name for name in formulas.executed(public.optimizers()) if name not in first]
    runs, rows, paths, keys = [], [], [], []
    for index, name in enumerate([*first, *others]):
        call = _best_call(name)
        rate = next(each for each in controls(call) if each.parameter == "learning_rate")
        style = f"color{index % COLORS}" + " dashed" * (index >= COLORS)
        key = f'<span class="key {style}">{name.short}</span>'
        checked = " checked" if name in first else ""
        box = f'<input type="checkbox" class="shown" autocomplete="off"{checked}>'
        runs.append(_run(call, [rate]) | {"style": style})
        rows.append(
            f'<div class="run compared {style}" role="group" aria-label="{name.short}">'
            f"<label>{box}{key}</label>{_control(rate)}</div>"
        )
        if name in first:
            paths.append(optimizers.draw_path(name, style))
            keys.append(key)
    return _descents(runs, "".join(paths), "".join(rows), _still_caption(" ".join(keys)))


def add_scripts(app: Sphinx, page: str, template: str, context: dict, doctree: object) -> None:
    if '<figure class="live"' in context.get("body", ""):
        for script in SCRIPTS:
            app.add_js_file(script, loading_method="defer")


def setup(app: Sphinx) -> None:
    for draw in (schedule, descent, comparison):
        add_fragment(app, draw)
    app.connect("html-page-context", add_scripts)
