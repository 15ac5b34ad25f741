"""Serve MathJax from the site itself: only the files that a page can load, 2 of its 24 MB."""

import shutil
from importlib import resources
from pathlib import Path

from sphinx.application import Sphinx

FOLDERS = ("output/chtml/fonts/woff-v2", "input/tex/extensions")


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
    app.connect("build-finished", copy_mathjax)
