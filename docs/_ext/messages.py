"""Decide what is translated: prose, labels and comments are; code, symbols and names never are."""

import re
from html import escape
from pathlib import Path

from docutils import nodes
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.builders.gettext import MsgOrigin
from sphinx.locale import get_translation
from sphinx.transforms import SphinxTransform

from doctests import public
from oarlock import _docstrings

DOMAIN = "docs"

_labels: dict[str, None] = {}


def translate(text: str) -> str:
    """Translate text that is not a paragraph of a page, and note it for the catalog."""
    _labels[text] = None
    return str(get_translation(DOMAIN)(text))


def _has_prose(node: nodes.Node) -> bool:
    if isinstance(node, nodes.Text):
        return bool(re.search("[A-Za-z]{2}", node))
    is_code = isinstance(node, nodes.literal | nodes.math | nodes.math_block)
    return not is_code and any(map(_has_prose, node.children))


class KeepCode(SphinxTransform):
    default_priority = 15  # before Sphinx translates, at 20

    def apply(self) -> None:
        names = {name.short for name in public.names()}
        for node in self.document.findall(nodes.TextElement):
            if isinstance(node, nodes.Inline | nodes.literal_block | nodes.doctest_block):
                continue
            is_link = any(node.findall(addnodes.pending_xref)) and not node.astext()
            if not (_has_prose(node) or is_link) or node.astext() in names:
                node["translatable"] = False


def translate_comments(app: Sphinx, doctree: nodes.document, docname: str) -> None:
    """Swap comments token by token, so that a translation cannot change the code."""
    for block in doctree.findall(
        lambda n: isinstance(n, nodes.literal_block | nodes.doctest_block)
    ):
        language = "pycon" if isinstance(block, nodes.doctest_block) else block.get("language")
        tokens = get_lexer_by_name(language or "text").get_tokens(block.astext())
        text = "".join(
            token.replace(comment, translate(comment))
            if kind is Comment.Single and re.search("[a-z]{2}", comment := token.strip("# \n"))
            else token
            for kind, token in tokens
        )
        block.rawsource = text.rstrip("\n")
        block[:] = [nodes.Text(block.rawsource)]
        block["language"] = language or "text"


def translate_words_in_math(app: Sphinx, doctree: nodes.document, docname: str) -> None:
    for block in doctree.findall(nodes.math_block):
        latex = re.sub(r"(?<=\\text\{)[^}]+", lambda words: translate(words[0]), block.astext())
        block[:] = [nodes.Text(latex)]


def extract_labels(app: Sphinx, doctree: nodes.document, docname: str) -> None:
    if app.builder.name == "gettext":
        for text in _labels:
            app.builder.catalogs[DOMAIN].add(text, MsgOrigin(docname, 0))
        _labels.clear()


def load_catalog(app: Sphinx) -> None:
    """Share one catalog between the pages, the labels, the theme and ``oarlock.help``."""
    app.builder.compile_all_catalogs()
    app.add_message_catalog(DOMAIN, public.ROOT / "locales")
    translate(_docstrings.MEMBERS)
    for template in sorted(Path(app.srcdir, "_theme").glob("*.html")):
        for _, text in re.findall(r"""say\((["'])(.+?)\1\)""", template.read_text("utf-8")):
            translate(text)


def offer_to_theme(app: Sphinx, page: str, template: str, context: dict, doctree: object) -> None:
    context["say"] = lambda text: escape(translate(text))


def setup(app: Sphinx) -> None:
    app.add_transform(KeepCode)
    app.connect("builder-inited", load_catalog)
    app.connect("html-page-context", offer_to_theme)
    app.connect("doctree-resolved", translate_comments)
    app.connect("doctree-resolved", translate_words_in_math)
    app.connect("doctree-resolved", extract_labels, priority=900)
