"""Turn a function that writes HTML into a directive of the same name, with hyphens."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from html import escape

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective
from sphinx.util.osutil import relative_uri

from docs._ext.messages import translate
from doctests import public


@dataclass(frozen=True)
class Page:
    """The page on which a fragment stands."""

    name: str

    def url(self, name: public.Name) -> str:
        return relative_uri(f"{self.name}.html", f"api/{name.page}.html")


def say(text: str, **html: object) -> str:
    """Translate a sentence for HTML, and fill in its ``{fields}``."""
    return escape(translate(text)).format(**html)


def table(head: list[str], rows: list[list[str]], style: str = "") -> str:
    top = "".join(f"<th>{cell}</th>" for cell in head)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<table class="{style}"><thead><tr>{top}</tr></thead><tbody>{body}</tbody></table>'


def figure(body: str, caption: str) -> str:
    return f"<figure>{body}<figcaption>{caption}</figcaption></figure>"


def _breakable(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "<wbr>", name)


def gallery(page: Page, cards: dict[public.Name, tuple[str, str]], caption: str) -> str:
    links = (
        f'<a href="{page.url(name)}">{picture}<b>{_breakable(name.short)}</b>{note}</a>'
        for name, (picture, note) in cards.items()
    )
    return figure(f'<div class="gallery">{"".join(links)}</div>', caption)


def insert_directive(docstring: list[str], directive: str) -> None:
    """Put a directive after a docstring's description, before its first section."""
    at = next(i for i, line in enumerate(docstring) if line.startswith("---")) - 1
    docstring[at:at] = [f".. {directive}", ""]


def add_fragment(app: Sphinx, write: Callable[..., str]) -> None:
    class Fragment(SphinxDirective):
        required_arguments = len(inspect.signature(write).parameters) - 1

        def run(self) -> list[nodes.Node]:
            return [nodes.raw("", write(Page(self.env.docname), *self.arguments), format="html")]

    app.add_directive(write.__name__.replace("_", "-"), Fragment)
