"""Write the index that the search loads, and ``llms.txt``.

Sphinx's own index needs words, which Chinese does not separate, and ranks all pages that hold
a word alike. The site is small enough for the browser to search its whole text instead.
"""

import json
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx

from docs._ext.messages import translate
from docs._ext.search_records import Record, plain, records
from doctests import public
from oarlock import _docstrings

VOCABULARY = public.ROOT / "locales/vocabulary.toml"
PORTING_GUIDE = "guides/porting"
SCRIPTS = ("search-text.js", "search-query.js", "search-rank.js", "search.js")
LABELS = {
    "found": "Results: {count}",
    "all": "Show all results",
    "nothing": "Nothing matches \N{LEFT DOUBLE QUOTATION MARK}{query}"
    "\N{RIGHT DOUBLE QUOTATION MARK}. Try fewer words, or one of these pages:",
}

_pages: dict[str, list[Record]] = {}
_torch_names: dict[str, set[str]] = defaultdict(set)


def _names_in(cell: nodes.entry) -> list[str]:
    """What a cell calls or sets: ``a=B(1), c=`` gives B and c, and a sentence gives nothing."""
    text = plain(cell)
    while (shorter := re.sub(r"\([^()]*\)", "", text)) != text:
        text = shorter
    parts = re.split("[,\N{IDEOGRAPHIC COMMA}\N{FULLWIDTH COMMA}]", text)
    found = [re.fullmatch(r"(?:\w+[=.])*(\w+)=?", part.strip(), re.ASCII) for part in parts]
    return [name[1] for name in found] if all(found) else []


def _read_torch_names(doctree: nodes.document) -> None:
    for table in doctree.findall(nodes.table):
        head, *rows = table.findall(nodes.row)
        if len(head) < 2 or plain(head[1]) != "PyTorch":
            continue
        for row in rows:
            ours, theirs = _names_in(row[0]), _names_in(row[1])
            if len(ours) == len(theirs):
                for our_name, their_name in zip(ours, theirs, strict=True):
                    _torch_names[our_name].add(their_name)


def index_page(
    app: Sphinx, page: str, _: str, context: dict, doctree: nodes.document | None
) -> None:
    if doctree is None:
        return
    path = page.removeprefix("api/") if page.startswith("api/oarlock") else ""
    _pages[page] = records(doctree, app.env.titles[page].astext(), path)
    if page == PORTING_GUIDE:
        _read_torch_names(doctree)


def _annotate(page: list[Record], documented: dict[str, public.Name]) -> None:
    """Add PyTorch's names and the English summaries, and shorten what a class inherits."""
    inherited = False
    for record in page:
        if record.kind != "parameter":
            inherited = record.kind == "member" and record.path not in documented
        record.aliases = sorted(_torch_names[record.path.rpartition(".")[2]])
        if inherited:
            # It is found by its name here, and by its text on the class that it comes from.
            record.inherited = True
            record.text = record.text[:1] if record.kind == "member" else []
            record.code = ""
        elif record.path in documented:
            record.keywords = _docstrings.summary(documented[record.path].docstring)


def _reading_order(app: Sphinx, page: str) -> Iterator[str]:
    yield page
    for child in app.env.toctree_includes.get(page, ()):
        yield from _reading_order(app, child)


def _labels() -> dict[str, str]:
    return {key: translate(text) for key, text in LABELS.items()}


def _search_script(pages: dict[str, list[Record]]) -> str:
    documented = {name.path: name for name in public.documented()}
    for page in pages.values():
        _annotate(page, documented)
    index = {
        "labels": _labels(),
        "vocabulary": tomllib.loads(VOCABULARY.read_text("utf-8")),
        "pages": {
            name: [{key: value for key, value in vars(each).items() if value} for each in page]
            for name, page in pages.items()
        },
    }
    text = json.dumps(index, ensure_ascii=False, separators=(",", ":"))
    return f"const SEARCH_INDEX = {text};\n"


def _llms_text(project: str, pages: dict[str, list[Record]]) -> str:
    lines = []
    for name, (page, *parts) in pages.items():
        summary = next((text for record in (page, *parts) for text in record.text), "")
        if name == "index":
            lines += [f"# {project}", "", f"> {summary}"]
            continue
        if name.endswith("index") or "/" not in name:
            lines += ["", f"## {page.title}", ""]
        lines.append(f"- [{page.title}]({name}.html): {summary}")
    return "\n".join(lines) + "\n"


def write_indexes(app: Sphinx, error: Exception | None) -> None:
    if app.builder.format != "html" or error:
        return
    pages = {name: _pages[name] for name in _reading_order(app, "index")}
    Path(app.outdir, "llms.txt").write_text(_llms_text(app.config.project, pages), "utf-8")
    # A script, because a page opened from disk may not fetch JSON.
    Path(app.outdir, "searchindex.js").write_text(_search_script(pages), "utf-8")


def replace_stock_search(app: Sphinx) -> None:
    app.builder.search = False
    _labels()  # notes them for the catalog, which is written before the index


def setup(app: Sphinx) -> None:
    app.setup_extension("docs._ext.messages")
    for script in SCRIPTS:
        app.add_js_file(script, loading_method="defer")
    app.connect("builder-inited", replace_stock_search)
    app.connect("html-collect-pages", lambda app: [("search", {}, "search.html")])
    app.connect("html-page-context", index_page)
    app.connect("build-finished", write_indexes)
