"""Read a NumPy-style docstring: the one parser behind ``help``, the site and the doctests."""

import inspect
import re
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass

ENTRY_SECTIONS = ("Parameters", "Attributes", "Returns", "Yields", "Raises", "Warns")
MEMBERS = "Members"
OPTIONAL = "{type}, optional"
DEFAULT = "{type}, default {value}"

_HEADING = re.compile(r"^(\w[\w ]*)\n-{3,}$", re.MULTILINE)
_QUALIFIER = re.compile(r"(.*?)(?:, (?:default (.+)|(optional)))?")
_PLAIN_TYPES = frozenset({"bool", "bytes", "dict", "float", "int", "list", "set", "str", "tuple"})


@dataclass(frozen=True)
class Entry:
    """A ``name : type, default value`` line and the description indented under it."""

    name: str
    type: str
    default: str | None
    optional: bool
    description: str


def sections(docstring: str) -> dict[str, str]:
    """Map each heading to its text; the text before the first heading is under ``""``."""
    parts = ["", *_HEADING.split(docstring)]
    return {title: text.strip("\n") for title, text in zip(parts[::2], parts[1::2], strict=True)}


def entries(title: str, text: str) -> list[Entry]:
    """Split one of the ``ENTRY_SECTIONS`` into its entries."""
    found = []
    for head, body in re.findall(r"^(\S.*)((?:\n(?: .*)?$)*)", text, re.MULTILINE):
        name, separator, kind = head.partition(" : ")
        if not separator and title not in ("Parameters", "Attributes"):
            name, kind = "", head
        qualified = _QUALIFIER.fullmatch(kind)
        assert qualified
        kind, default, optional = qualified.groups()
        found.append(Entry(name, kind, default, bool(optional), textwrap.dedent(body).strip()))
    return found


def summary(docstring: str) -> str:
    """Return the first paragraph, on one line."""
    return " ".join(docstring.split("\n\n")[0].split())


def translate_type(kind: str, translate: Callable[[str], str]) -> str:
    """Translate ``list of arrays`` and the ``or`` of a choice, but not ``float`` or ``Tensor``."""
    first, joint, second = kind.partition(" or ")
    if joint and " of " not in kind:
        first, second = translate_type(first, translate), translate_type(second, translate)
        return translate("{first} or {second}").format(first=first, second=second)
    words = re.findall(r"(?<![\w.'\"])[a-z_]+(?![\w.'\"])", kind)
    return kind if _PLAIN_TYPES.issuperset(words) else translate(kind)


def members(owner: object) -> list[str]:
    """Name a class's public methods and properties: its own first, then the inherited ones."""
    names = (
        name
        for base in getattr(owner, "__mro__", ())
        if base.__module__.partition(".")[0] not in sys.stdlib_module_names
        for name in vars(base)
        if not name.startswith("_") and name not in getattr(owner, "_unlisted", ())
    )
    values = {name: getattr(owner, name, None) for name in names}
    return [n for n, value in values.items() if inspect.isroutine(value) or type(value) is property]
