"""Cut a page into the places at which a search result can open."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from docutils import nodes
from docutils.utils.math import tex2unichar
from sphinx import addnodes

_SYMBOLS = {
    **tex2unichar.mathalpha,
    **tex2unichar.mathbin,
    **tex2unichar.mathfence,
    **tex2unichar.mathop,
    **tex2unichar.mathord,
    **tex2unichar.mathradical,
    **tex2unichar.mathrel,
}
_STYLE = re.compile(r"\\(?:math[a-z]+|text[a-z]*|operatorname|left|right)\b|\\[,;! ]")
_GROUP = r"(\{(?:[^{}]|\{[^{}]*\})*\})"
_FRACTION = re.compile(rf"\\[td]?frac{_GROUP}{_GROUP}")
_CODE = nodes.literal_block | nodes.doctest_block
_UNREAD = addnodes.desc_signature | nodes.Invisible | nodes.math_block | nodes.raw | nodes.rubric


@dataclass
class Record:
    """A page's opening, a section, a member or a parameter."""

    kind: str
    anchor: str
    title: str
    path: str = ""  # the dotted name of what it documents
    text: list[str] = field(default_factory=list)  # a paragraph or a table's row to an item
    code: str = ""
    keywords: str = ""  # searched, but never shown
    aliases: list[str] = field(default_factory=list)
    inherited: bool = False


def plain_math(latex: str) -> str:
    """Write an inline formula as text that reads well in an excerpt."""
    text = _STYLE.sub("", latex)
    text = _FRACTION.sub(r"\1/\2", text)
    text = re.sub(r"\\([A-Za-z]+)", lambda command: _SYMBOLS.get(command[1], command[1]), text)
    text = re.sub(r"\{(\w*)\}", r"\1", text)
    return text.translate(str.maketrans("{}", "()", "\\"))


def _pieces(node: nodes.Node) -> Iterator[str]:
    if isinstance(node, nodes.math):
        yield plain_math(node.astext())
    elif isinstance(node, nodes.Text):
        yield node.astext()
    elif isinstance(node, nodes.row):
        yield " \N{MIDDLE DOT} ".join(filter(None, map(plain, node.children)))
    elif not isinstance(node, _UNREAD) and "headerlink" not in node["classes"]:
        for child in node.children:
            yield from _pieces(child)
            yield "" if isinstance(child, nodes.Inline | nodes.Text) else " "


def plain(node: nodes.Node) -> str:
    """The text of a node, on one line."""
    return " ".join("".join(_pieces(node)).split())


def _member(node: addnodes.desc) -> Record:
    path = next(iter(node[0]["ids"]), "")
    return Record("member", path, ".".join(path.split(".")[-2:]), path)


def _parameters(item: nodes.definition_list_item, owner: Record) -> Iterator[Record]:
    term, definition = item[0], item[-1]
    anchors = [*item["ids"], *(i for each in term.findall(nodes.Element) for i in each["ids"])]
    anchor = anchors[0] if anchors else owner.anchor
    for name in re.findall(r"\w+", term.next_node(nodes.literal).astext()):
        title = f"{owner.title}({name})"
        yield Record("parameter", anchor, title, f"{owner.path}.{name}", [plain(definition)])


def _is_parameter(node: nodes.Element) -> bool:
    if not isinstance(node, nodes.definition_list_item):
        return False
    section = node.parent.parent
    return section.get("title") in ("Parameters", "Attributes")


def _holds_members(node: nodes.Element, record: Record) -> bool:
    """A class does, and so does a section of a page that several names share."""
    return isinstance(node, addnodes.desc_content) or record.kind == "section"


def _read(node: nodes.Element, record: Record) -> Iterator[Record]:
    """Add what a node holds to its record, and yield the records that start within it."""
    for child in node.children:
        if isinstance(child, nodes.Text | nodes.title | _UNREAD):
            continue
        # A module's table of names only repeats the summaries of other pages.
        if {"module", "names"} & set(child["classes"]):
            continue
        if isinstance(child, _CODE):
            record.code += " ".join(re.findall(r"[^\W\d]\w+", child.astext())) + " "
        elif isinstance(child, nodes.paragraph | nodes.row | nodes.term):
            record.text += filter(None, [plain(child)])
        elif _is_parameter(child):
            yield from _parameters(child, record)
        elif isinstance(child, nodes.section) and not isinstance(node, nodes.document):
            section = Record("section", child["ids"][0], plain(child[0]))
            yield from (section, *_read(child, section))
        elif isinstance(child, addnodes.desc) and _holds_members(node, record):
            member = _member(child)
            yield from (member, *_read(child, member))
        else:
            yield from _read(child, record)


def records(doctree: nodes.document, title: str, path: str) -> list[Record]:
    """The page's own record, then those of its parts."""
    page = Record("page", "", title, path)
    return [page, *_read(doctree, page)]
