"""Index the pages' text for the search page and for ``llms.txt``.

Sphinx's own index needs words, which Chinese does not separate, and ranks all pages that hold
a word alike. The site is small enough to search its whole text for substrings instead.
"""

import json
from collections.abc import Iterator
from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

from doctests import public

_UNREAD = (
    addnodes.desc_signature,
    nodes.doctest_block,
    nodes.Invisible,
    nodes.literal_block,
    nodes.math,
    nodes.math_block,
    nodes.raw,
)

_records: dict[str, list[dict[str, str]]] = {}


def _pieces(node: nodes.Node) -> Iterator[str]:
    if isinstance(node, nodes.Text):
        yield node.astext()
    for child in node.children:
        is_member = isinstance(child, addnodes.desc) and isinstance(node, addnodes.desc_content)
        if not is_member and not isinstance(child, _UNREAD):
            yield from _pieces(child)
            yield "" if isinstance(child, nodes.Inline | nodes.Text) else " "


def _text(node: nodes.Node) -> str:
    return " ".join("".join(_pieces(node)).split())


def _record(url: str, title: str, node: nodes.Element) -> dict[str, str]:
    prose = (each for each in node.findall(nodes.paragraph) if "module" not in each["classes"])
    signature = next(node.findall(addnodes.desc_signature), nodes.Element())
    return {
        "url": url,
        "title": title,
        "summary": _text(next(prose, nodes.paragraph())),
        "headings": " ".join(map(_text, node.findall(nodes.title))),
        "arguments": " ".join(
            argument.astext().partition("=")[0]
            for argument in signature.findall(addnodes.desc_parameter)
        ),
        "text": _text(node),
    }


def index_page(
    app: Sphinx, page: str, _: str, context: dict, doctree: nodes.document | None
) -> None:
    if doctree is None:
        return
    _records[page] = [_record(f"{page}.html", app.env.titles[page].astext(), doctree)]
    # An inherited method is found once, on the class that it comes from.
    members = {name.path: name for name in public.documented() if name.owner}
    for signature in doctree.findall(addnodes.desc_signature):
        for member in filter(None, map(members.get, signature["ids"])):
            title = f"{member.owner.short}.{member.short}"
            _records[page].append(_record(f"{page}.html#{member.path}", title, signature.parent))


def _reading_order(app: Sphinx, page: str) -> Iterator[str]:
    yield page
    for child in app.env.toctree_includes.get(page, ()):
        yield from _reading_order(app, child)


def write_indexes(app: Sphinx, error: Exception | None) -> None:
    if app.builder.format != "html" or error:
        return
    pages = [_records[page] for page in _reading_order(app, "index")]
    # A script, because a page opened from disk may not fetch JSON.
    index = json.dumps([record for page in pages for record in page], ensure_ascii=False)
    Path(app.outdir, "searchindex.js").write_text(f"const PAGES = {index};\n", "utf-8")
    lines = [f"# {app.config.project}", "", f"> {pages[0][0]['summary']}"]
    for page, *_ in pages[1:]:
        if page["url"].endswith("index.html") or "/" not in page["url"]:
            lines += ["", f"## {page['title']}", ""]
        lines.append("- [{title}]({url}): {summary}".format(**page))
    Path(app.outdir, "llms.txt").write_text("\n".join(lines) + "\n", "utf-8")


def replace_stock_search(app: Sphinx) -> None:
    app.builder.search = False


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", replace_stock_search)
    app.connect("html-collect-pages", lambda app: [("search", {}, "search.html")])
    app.connect("html-page-context", index_page)
    app.connect("build-finished", write_indexes)
