"""Show the recorded benchmark results. No figure on the site is typed in."""

import importlib
import json
import math
import pkgutil
import re
import statistics
from html import escape

from sphinx.application import Sphinx

from benchmarks import LIMIT, OURS, finetune, library, report, workloads
from benchmarks.__main__ import RESULTS
from docs._ext.fragments import Page, add_fragment, figure, say, table
from docs._ext.messages import translate
from doctests import public

TIMES = "\N{MULTIPLICATION SIGN}"
# The bars are logarithmic, from the first ratio to the second.
BAR_RANGE = (0.25, 64)


def _results() -> dict:
    return json.loads(RESULTS.read_text("utf-8"))


def _rows(group: str) -> list[report.Row]:
    return [row for row in _results()["rows"] if group in (row["group"], "all")]


def _anchor(group: str) -> str:
    return f"rows-{group}"


def _name(name: str) -> str:
    """Translate a workload's name part by part, since most parts recur and many are code."""
    code = {each.short for each in public.documented()}

    def part(text: str) -> str:
        words = re.findall(r"\b[a-z][a-z_]+\b", text)
        return translate(text) if words and text not in code else text

    comma = translate("{first}, {second}").format(first="", second="")
    return escape(comma.join(map(part, name.split(", "))))


def _bar(ratio: float) -> str:
    def place(value: float) -> float:
        low, high = BAR_RANGE
        return 100 * math.log(min(max(value, low), high) / low) / math.log(high / low)

    left, right = sorted((place(1), place(ratio)))
    style = f"margin-left: {left:.1f}%; width: {right - left:.1f}%"
    return f'<div class="bar"><i class="{"slower" * (ratio < 1)}" style="{style}"></i></div>'


def benchmarks(page: Page, group: str) -> str:
    """One group's rows, or ``all``, with a bar for each ratio."""
    limit = say("hardware limit")
    rows = [
        [
            _name(row["name"]),
            f"<b>{_ratio(row['ratio'])}</b>{_bar(row['ratio'])}",
            report.duration(row["seconds"][OURS]),
            report.duration(row["seconds"][row["fastest"]])
            + f"<small>{limit if library(row['fastest']) == LIMIT else row['fastest']}</small>",
        ]
        for row in _rows(group)
    ]
    head = [say("Workload"), say("Speed-up"), "Oarlock", say("Fastest peer")]
    chart = figure(table(head, rows, "results"), say("The bars are logarithmic, and start at 1."))
    return f'<div id="{_anchor(group)}">{chart}</div>'


def benchmark_machines(page: Page) -> str:
    rows = [
        [
            escape(
                " + ".join(filter(None, [each.get("gpu"), f"{each['cpu']} ({each['system']})"]))
            ),
            str(each["cores"]),
            f"<time>{each['date']}</time>",
            ", ".join(f"{name} {version}" for name, version in each["versions"].items()),
        ]
        for each in _results()["machines"].values()
    ]
    return table([say("Processor"), say("Cores"), say("Date"), say("Versions")], rows)


def fine_tuning(page: Page) -> str:
    rows = [
        [
            f"<code>{row['library']}</code>",
            row["dtype"],
            f"{row['loss']:.4f}",
            report.duration(row["seconds"]),
            f"{row['mebibytes']:,} MiB",
        ]
        for row in json.loads(finetune.RESULTS.read_text("utf-8"))
    ]
    head = [
        say("The AdamW of"),
        say("Type of the weights"),
        say("Final loss"),
        say("Time of the optimizer's step"),
        say("Peak memory"),
    ]
    caption = say(
        "Single runs of {steps} steps on {model}, each on {batch} sequences of {tokens} tokens "
        "from Python's language reference. The loss is the mean of the last {last} steps. Recorded "
        "by {command}.",
        steps=finetune.STEPS,
        model=f"<code>{finetune.MODEL}</code>",
        batch=finetune.BATCH,
        tokens=finetune.TOKENS,
        last=finetune.LAST,
        command="<code>python -m benchmarks.finetune</code>",
    )
    return figure(table(head, rows), caption)


def _ratio(value: float) -> str:
    """Show a ratio with its recorded digits, so that a loss is never rounded to a tie."""
    rounded = float(f"{value:.3g}")  # or 1,230 would show as 1.23e+03
    return f"{rounded:g}{TIMES}"


def _tile(group: str, label: str) -> str:
    ratios = [row["ratio"] for row in _rows(group) if library(row["fastest"]) != LIMIT]
    spread = say(
        "{low} to {high} over {count} workloads",
        low=_ratio(min(ratios)),
        high=_ratio(max(ratios)),
        count=len(ratios),
    )
    link = f'<a href="performance.html#{_anchor(group)}">{label}</a>'
    return f"<div><b>{_ratio(statistics.median(ratios))}</b>{link}<small>{spread}</small></div>"


def headline(page: Page) -> str:
    """The median ratio of the main groups, each linked to its rows. It stands on the home page."""
    labels = {
        "optimizers": say("Element-wise optimizers"),
        "matmul": say("Matrix products"),
        "samplers": say("Samplers"),
    }
    tiles = "".join(_tile(group, label) for group, label in labels.items())
    caption = say("Median speed-up on the CPU, against the fastest peer in each workload.")
    return figure(f'<div class="headline">{tiles}</div>', caption)


def note_labels(app: Sphinx) -> None:
    """Put every workload's name in the catalog, so that recording results never changes it."""
    for group in pkgutil.iter_modules(workloads.__path__):
        if not group.name.startswith("_"):
            for workload in importlib.import_module(f"{workloads.__name__}.{group.name}").WORKLOADS:
                _name(workload.name)
    benchmarks(Page("index"), "all")
    benchmark_machines(Page("index"))


def setup(app: Sphinx) -> None:
    for write in (benchmarks, benchmark_machines, fine_tuning, headline):
        add_fragment(app, write)
    app.connect("builder-inited", note_labels, priority=600)
