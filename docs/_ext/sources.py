"""List the source of each module, with links from every signature and back to it."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pygments
from docutils import nodes
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer
from sphinx.application import Sphinx

from docs._ext import signatures
from docs._ext.fragments import Page
from docs._ext.messages import translate
from docs._ext.outline import Heading
from doctests import public

PACKAGE = public.ROOT / "package"


@dataclass(frozen=True, order=True)
class Definition:
    """Where a class or a function starts; the file is relative to the package's folder."""

    file: Path
    line: int


@functools.cache
def _definition(value: object) -> Definition:
    code = inspect.unwrap(value.fget if isinstance(value, property) else value)
    file = Path(inspect.getsourcefile(code)).resolve().relative_to(PACKAGE.resolve())
    return Definition(file, inspect.getsourcelines(code)[1])


def _listing(file: Path) -> Page:
    return Page(f"_modules/{file.with_suffix('').as_posix()}")


def link_signatures(app: Sphinx, doctree: nodes.document, docname: str) -> None:
    for signature, name in signatures.on_page(doctree):
        definition = _definition(name.value)
        url = app.builder.get_relative_uri(docname, _listing(definition.file).name)
        signature += nodes.reference(
            "", translate("Source"), refuri=f"{url}#L{definition.line}", classes=["source"]
        )


def _names_by_file() -> dict[Path, dict[int, list[public.Name]]]:
    """The names that each line defines, less those that a class only inherits."""
    found = defaultdict(lambda: defaultdict(list))
    own = [name for name in signatures.names().values() if not signatures.inherited_from(name)]
    for name in sorted(own, key=lambda name: _definition(name.value)):
        definition = _definition(name.value)
        found[definition.file][definition.line].append(name)
    return found


def _code(file: Path, names: dict[int, list[public.Name]]) -> str:
    text = (PACKAGE / file).read_text("utf-8")
    html = pygments.highlight(text, PythonLexer(stripnl=False), HtmlFormatter(nowrap=True))
    lines = html.split("\n")
    for line, defined in names.items():
        links = "".join(
            f'<a href="{signatures.url(_listing(file), name)}">{signatures.label(name)}</a>'
            for name in defined
        )
        lines[line - 1] = f'<span class="definition" id="L{line}">{links}</span>{lines[line - 1]}'
    return "\n".join(lines)


def list_sources(app: Sphinx) -> Iterator[tuple[str, dict, str]]:
    names = _names_by_file()
    files = list(names)
    for index, file in enumerate(files):
        context = {
            "title": file.as_posix(),
            "code": _code(file, names[file]),
            "outline": [
                Heading(f"L{line}", defined[0].short, is_nested=bool(defined[0].owner))
                for line, defined in names[file].items()
            ],
        }
        for key, step in (("prev", -1), ("next", 1)):
            other = files[(index + step) % len(files)]
            link = app.builder.get_relative_uri(_listing(file).name, _listing(other).name)
            context[key] = {"title": other.as_posix(), "link": link}
        yield _listing(file).name, context, "source.html"


def setup(app: Sphinx) -> None:
    app.connect("doctree-resolved", link_signatures)
    app.connect("html-collect-pages", list_sources)
