"""Say on its page when to choose an optimizer or scheduler, its memory, and its PyTorch name."""

import re
import tomllib
from collections.abc import Iterator
from html import escape
from pathlib import Path

from sphinx.application import Sphinx
from sphinx.util.osutil import relative_uri

from docs._ext.fragments import Page, add_fragment, insert_directive, say
from docs._ext.messages import translate
from docs._ext.optimizers import state_bytes
from doctests import public, tables

OCCASIONS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


def _classes() -> dict[str, public.Name]:
    return {name.path: name for name in (*public.optimizers(), *public.schedulers())}


def _code(text: str) -> str:
    return f"<code>{escape(text)}</code>"


def _cell(markdown: str) -> str:
    """Translate a table's cell by the message that its guide has for it."""
    return re.sub("`(.+?)`", r"<code>\1</code>", escape(translate(markdown)))


def occasion(name: public.Name) -> str:
    """When to choose a class: its row in the choosing guide, or else its line in advice.toml."""
    for heading in ("Optimizers", "Schedules"):
        for when, choices, *_ in tables.rows("choosing", heading):
            if f"{name.path}`" in choices:
                return when
    if name.short not in OCCASIONS:
        raise LookupError(f"say when to choose {name.short}, in choosing.md or advice.toml")
    return OCCASIONS[name.short]


def _memory(name: public.Name) -> str:
    if name in public.schedulers():
        return say("A few numbers, whatever the size of the model or the length of the run.")
    size = state_bytes(name)
    if size.isdecimal():
        return say("{size} bytes of state per float32 weight, with the default options.", size=size)
    return say("The state {growth}.", growth=size)


def _counterpart(name: public.Name) -> str:
    rows = tables.comparisons(name, "Optimizers", "Schedulers", "Rules that differ")
    if not rows:
        return say("There is no equivalent.")
    row = rows[0]
    is_scheduler = name in public.schedulers()
    module = "torch.optim.lr_scheduler" if is_scheduler else "torch.optim"
    path = _code(f"{module}.{tables.called(row.theirs)}")
    if row.remark != "same":
        return say("{name} is the closest.", name=path)
    calls = {"name": path, "ours": _code(row.ours), "theirs": _code(row.theirs)}
    if is_scheduler:
        text = "{name}. With an optimizer whose rate is 0.1, {theirs} gives the rates of {ours}."
        return say(text, **calls)
    return say("{name}. Its {theirs} takes the same steps as {ours}.", **calls)


def _lines(page: Page, name: public.Name) -> Iterator[str]:
    def line(label: str, guide: str, text: str) -> str:
        url = relative_uri(f"{page.name}.html", "guides/") + guide
        link = f'<a href="{url}"><strong>{label}</strong></a>'
        return say("{label}: {answer}", label=link, answer=text)

    is_scheduler = name in public.schedulers()
    choosing = "choosing.html#schedules" if is_scheduler else "choosing.html#optimizers"
    porting = "porting.html#schedulers" if is_scheduler else "porting.html#optimizers"
    yield line(say("When to choose it"), choosing, say("{clause}.", clause=_cell(occasion(name))))
    yield line(say("Memory use"), choosing, _memory(name))
    yield line(say("In PyTorch"), porting, _counterpart(name))
    for row in tables.comparisons(name, "Defaults that differ"):
        calls = {"ours": _code(row.ours), "theirs": _code(row.theirs)}
        text = say("{ours} here, and {theirs} in PyTorch.", **calls)
        if re.search(r"[( ][a-z_]+[,)]", row.ours + row.theirs):
            text += " " + say("An argument with no value is required.")
        yield line(say("Defaults that differ"), "porting.html#defaults-that-differ", text)
    for row in tables.comparisons(name, "Rules that differ"):
        yield line(say("Rules that differ"), "porting.html#rules-that-differ", _cell(row.remark))


def advice(page: Page, path: str) -> str:
    items = (f"<li><p>{line}</p></li>" for line in _lines(page, _classes()[path]))
    return f'<ul class="advice">{"".join(items)}</ul>'


def advise(app: Sphinx, what: str, path: str, value: object, _: object, lines: list[str]) -> None:
    """Put the advice after the description, and so before the picture and the first section."""
    if path in _classes():
        insert_directive(lines, f"advice:: {path}")


def setup(app: Sphinx) -> None:
    add_fragment(app, advice)
    app.connect("autodoc-process-docstring", advise, priority=350)
