"""Match the signatures of the reference with the public names that they show."""

import functools
import inspect
from collections.abc import Iterator

from docutils import nodes
from sphinx import addnodes

from docs._ext.fragments import Page
from doctests import public


@functools.cache
def names() -> dict[str, public.Name]:
    """Every name that has a signature, by its path, which is also its anchor."""
    return {each.path: each for name in public.names() for each in (name, *public.members(name))}


def on_page(doctree: nodes.document) -> Iterator[tuple[addnodes.desc_signature, public.Name]]:
    for signature in list(doctree.findall(addnodes.desc_signature)):
        for anchor in signature["ids"]:
            if anchor in names():
                yield signature, names()[anchor]


@functools.cache
def bases(name: public.Name) -> list[public.Name]:
    """A class's public base classes, the nearest first."""
    ancestors = inspect.getmro(name.value)[1:] if inspect.isclass(name.value) else ()
    return [each for base in ancestors for each in public.names() if each.value is base]


def inherited_from(member: public.Name) -> public.Name | None:
    """The same member on the farthest public base class that has it."""
    for base in reversed(bases(member.owner) if member.owner else []):
        original = names().get(f"{base.path}.{member.short}")
        if original and original.value == member.value:
            return original
    return None


def label(name: public.Name) -> str:
    return f"{name.owner.short}.{name.short}" if name.owner else name.short


def url(page: Page, name: public.Name) -> str:
    return f"{page.url(name)}#{name.path}"
