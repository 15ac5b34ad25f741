"""Sphinx settings. `make docs` builds both languages through build.py."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "package")]

import oarlock  # noqa: E402

project = "Oarlock"
version = release = oarlock.__version__

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "docs._ext.api",
    "docs._ext.benchmarks",
    "docs._ext.docstrings",
    "docs._ext.engine",
    "docs._ext.formulas",
    "docs._ext.language",
    "docs._ext.markup",
    "docs._ext.memory",
    "docs._ext.messages",
    "docs._ext.optimizers",
    "docs._ext.outline",
    "docs._ext.pages",
    "docs._ext.pictures",
    "docs._ext.references",
    "docs._ext.related",
    "docs._ext.search",
    "docs._ext.sources",
]
exclude_patterns = ["_*"]
nitpicky = True
myst_enable_extensions = ["attrs_block", "colon_fence", "dollarmath"]
myst_heading_anchors = 3
smartquotes = False
highlight_language = "text"
trim_doctest_flags = False

add_module_names = True
autodoc_typehints = "none"
toc_object_entries = False
add_function_parentheses = False

locale_dirs = ["../locales"]
gettext_compact = "docs"
gettext_location = False

html_theme = "_theme"
html_theme_path = ["."]
html_title = project
html_favicon = "_theme/static/logo.svg"
html_copy_source = False
html_use_index = False
html_domain_indices = False
html_permalinks_icon = "#"
