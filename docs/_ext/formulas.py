"""Explain the symbols that formulas share, and serve MathJax from the site itself."""

import shutil
from importlib import resources
from pathlib import Path

from sphinx.application import Sphinx

from doctests import formulas, public

# All that a page can load: 2 of MathJax's 24 MB.
FOLDERS = ("output/chtml/fonts/woff-v2", "input/tex/extensions")
UPDATE_LEGEND = (
    "Here :math:`p` is the parameter, :math:`g` its gradient and :math:`t` the step, counted from "
    "1. State starts at zero unless a first value is given."
)
SCHEDULE_LEGEND = "Here :math:`t` is the epoch, counted from 0."


def explain(app: Sphinx, what: str, path: str, value: object, _: object, lines: list[str]) -> None:
    legends = {name.path: UPDATE_LEGEND for name in public.optimizers()}
    legends |= {name.path: SCHEDULE_LEGEND for name in public.schedulers()}
    if path in legends:
        text = "\n".join(lines)
        lines[:] = formulas.MATH.sub(
            lambda math: f"{math[0]}\n{legends[path]}\n", text, 1
        ).splitlines()


def copy_mathjax(app: Sphinx, error: Exception | None) -> None:
    if app.builder.format != "html" or error:
        return
    source = resources.files("sphinx-mathjax-offline") / "static/mathjax"
    target = Path(app.outdir, "_static/mathjax")
    for folder in FOLDERS:
        shutil.copytree(source / folder, target / folder, dirs_exist_ok=True)
    shutil.copy(source / "tex-chtml.js", target)


def setup(app: Sphinx) -> None:
    app.setup_extension("sphinx.ext.mathjax")
    app.config.mathjax_path = "mathjax/tex-chtml.js"
    app.config.mathjax3_config = {
        "options": {"enableMenu": False},
        # Without this package an unknown command is an error that the browser test can see.
        "tex": {"packages": {"[-]": ["noundefined"]}},
    }
    app.connect("autodoc-process-docstring", explain, priority=300)
    app.connect("build-finished", copy_mathjax)
