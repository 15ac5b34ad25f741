"""Outline a page: its sections, or the parts of a docstring and the members of its class."""

from collections.abc import Iterator
from dataclasses import dataclass

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

from docs._ext.messages import translate
from oarlock import _docstrings


@dataclass(frozen=True)
class Heading:
    """A line of the outline."""

    anchor: str
    text: str
    is_nested: bool = False


def _depth(node: nodes.Node, kind: type) -> int:
    return isinstance(node, kind) + (_depth(node.parent, kind) if node.parent else 0)


def _in_section(node: nodes.Node) -> bool:
    """Whether it lies under a heading, as a name does that shares its page with others."""
    return _depth(node, nodes.section) > 1


def name_rubrics(app: Sphinx, doctree: nodes.document, docname: str) -> None:
    """Take each anchor from the English text, so that both languages have the same."""
    for index, rubric in enumerate(doctree.findall(nodes.rubric)):
        if not rubric["ids"] and _depth(rubric, addnodes.desc) == 1 and not _in_section(rubric):
            rubric["ids"] = [f"part-{nodes.make_id(rubric.rawsource) or index}"]


def _headings(doctree: nodes.document) -> Iterator[Heading]:
    for node in doctree.findall(nodes.Element):
        if not node["ids"]:
            continue
        if isinstance(node, nodes.section) and (depth := _depth(node, nodes.section)) > 1:
            yield Heading(node["ids"][0], node[0].astext(), is_nested=depth > 2)
        elif isinstance(node, nodes.rubric):
            yield Heading(node["ids"][0], node.astext())
        elif isinstance(node, addnodes.desc_signature):
            is_member = _depth(node, addnodes.desc) > 1
            if is_member and _in_section(node):
                continue
            if is_member and node.parent is node.parent.parent.next_node(addnodes.desc):
                yield Heading(node["ids"][0], translate(_docstrings.MEMBERS))
            text = node.next_node(addnodes.desc_name).astext()
            yield Heading(node["ids"][0], text, is_nested=is_member or _in_section(node))


def offer_to_theme(
    app: Sphinx, page: str, template: str, context: dict, doctree: nodes.document | None
) -> None:
    if doctree is not None:
        context["outline"] = list(_headings(doctree))


def setup(app: Sphinx) -> None:
    app.connect("doctree-resolved", name_rubrics, priority=800)  # after others add rubrics
    app.connect("html-page-context", offer_to_theme)
