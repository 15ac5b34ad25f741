"""Lay out a NumPy-style docstring, with each description as a message of its own."""

import re
import textwrap

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.transforms.post_transforms import SphinxPostTransform
from sphinx.util.docutils import SphinxDirective

from docs._ext import signatures
from docs._ext.messages import translate
from doctests import public
from oarlock import _docstrings


class entry(nodes.General, nodes.Element):
    """A description that waits for translation before its name and type are set beside it."""


class Entries(SphinxDirective):
    """``.. entries:: Parameters``, around the text of that section."""

    required_arguments = 1
    has_content = True

    def run(self) -> list[nodes.Node]:
        (title,) = self.arguments
        section = nodes.container(classes=["entries"], title=title)
        for each in _docstrings.entries(title, "\n".join(self.content)):
            section += entry("", *self.parse_text_to_nodes(each.description), entry=each)
        return [section]


def to_rest(app: Sphinx, what: str, name: str, value: object, _: object, lines: list[str]) -> None:
    parts = []
    for title, text in _docstrings.sections("\n".join(lines)).items():
        if title in _docstrings.ENTRY_SECTIONS:
            parts.append(f".. entries:: {title}\n\n{textwrap.indent(text, '   ')}")
        else:
            parts.append(f".. rubric:: {title}\n\n{text}" if title else text)
    lines[:] = [*"\n\n".join(parts).splitlines(), ""]


class LayOutEntries(SphinxPostTransform):
    default_priority = 5  # before references are resolved, since types become links

    def run(self) -> None:
        self.links = {name.short for name in public.names() if name.short[0].isupper()}
        if self.env.docname.removeprefix("api/") in public.FRONTS:
            self.links -= {"LRScheduler", "Optimizer", "Tensor"}  # there they are the framework's
        self.anchors = set(signatures.names())
        for section in list(self.document.findall(nodes.container)):
            if "entries" in section["classes"]:
                title = section["title"]
                is_line = title not in ("Parameters", "Attributes") and len(section) == 1
                section[:] = (self.line if is_line else self.listing)(title, section.children)

    def line(self, title: str, entries: list[entry]) -> list[nodes.Node]:
        """``Returns: float, the rate``: the type opens the line."""
        (only,) = entries
        if not only.children or not isinstance(only[0], nodes.paragraph):
            return self.listing(title, entries)
        before, _, after = translate("{label}: {type} \N{EN DASH} {text}").partition("{type}")
        label = nodes.strong("", before.format(label=translate(title)))
        only[0][:0] = [label, *self.type(only["entry"].type), nodes.Text(after.format(text=""))]
        return only.children

    def listing(self, title: str, entries: list[entry]) -> list[nodes.Node]:
        items = nodes.definition_list()
        for each in entries:
            head = each["entry"]
            details = nodes.inline("", "", *self.type(head.type), classes=["type"])
            if head.optional:
                details += nodes.Text(translate(_docstrings.OPTIONAL).format(type=""))
            elif head.default:
                details += nodes.Text(translate(_docstrings.DEFAULT).format(type="", value=""))
                details += nodes.literal("", head.default)
            term = self.term(title, each)
            term += details
            items += nodes.definition_list_item("", term, nodes.definition("", *each.children))
        return [nodes.rubric(title, translate(title)), items]

    def term(self, title: str, described: entry) -> nodes.term:
        """The names of an entry, each as a link to an anchor of its own."""
        term = nodes.term()
        names = re.findall(r"[*\w]+", described["entry"].name.replace("\\", ""))
        for name in names:
            anchor = self.anchor(title, described, name.lstrip("*"))
            term["ids"].append(anchor)
            term += nodes.reference("", "", nodes.literal("", name), refid=anchor)
            term += nodes.Text(" " if name == names[-1] else ", ")
        return term

    def anchor(self, title: str, node: nodes.Element, name: str) -> str:
        """``path.name``, or ``path.name-parameters`` if a member or an earlier entry has that."""
        while node and not isinstance(node, addnodes.desc):
            node = node.parent
        path = node[0]["ids"][0] if node else self.env.docname.removeprefix("api/")
        anchor = f"{path}.{name}"
        if anchor in self.anchors:
            anchor += f"-{title.lower()}"
        self.anchors.add(anchor)
        return anchor

    def type(self, kind: str) -> list[nodes.Node]:
        text = _docstrings.translate_type(kind, translate)
        return [
            addnodes.pending_xref(
                "", nodes.Text(word), refdomain="py", reftype="obj", reftarget=word
            )
            if word in self.links
            else nodes.Text(word)
            for word in re.split(r"([A-Za-z]\w*)", text.replace("`", ""), flags=re.ASCII)
        ]


def setup(app: Sphinx) -> None:
    app.add_directive("entries", Entries)
    app.add_post_transform(LayOutEntries)
    app.connect("autodoc-process-docstring", to_rest)
