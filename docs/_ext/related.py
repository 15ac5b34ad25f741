"""Link each name in the reference to the guides that use it, and to its relatives."""

import functools
import inspect
from html import escape

import numpy as np
from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

from docs._ext import references, signatures
from docs._ext.fragments import Page, say
from docs._ext.messages import translate
from docs._ext.usage import Usage
from doctests import public

GUIDES = ("guides/", "quickstart")

_guides: dict[str, Usage] = {}


def _section(node: nodes.Element) -> str:
    return node["ids"][0] if isinstance(node, nodes.section) else _section(node.parent)


def read_guide(app: Sphinx, doctree: nodes.document) -> None:
    """A guide uses the names in its examples, and those that its text refers to."""
    docname = app.env.docname
    if not docname.startswith(GUIDES):
        return
    blocks = [x for x in doctree.findall(nodes.literal_block) if x.get("language") == "pycon"]
    usage = _guides[docname] = Usage()
    for block in blocks:
        usage.read(block.astext(), _section(block))
    for link in doctree.findall(addnodes.pending_xref):
        if link.get("refdomain") == "py":
            for path in references.paths(link["reftarget"])[:1]:
                usage.paths.setdefault(path, _section(link))


@functools.cache
def _is_distinctive(attribute: str) -> bool:
    """Whether ``x.attribute`` can mean only one member, whatever ``x`` is."""
    members = [each for each in public.documented() if each.owner and each.short == attribute]
    return len(members) == 1 and not any(hasattr(x, attribute) for x in (np.ndarray, dict, list))


def _first_use(name: public.Name, usage: Usage) -> str | None:
    if name.path in usage.paths:
        return usage.paths[name.path]
    if name.owner and (name.owner.path in usage.paths or _is_distinctive(name.short)):
        return usage.attributes.get(name.short)
    return None


def _guide_links(app: Sphinx, page: Page, name: public.Name) -> list[str]:
    return [
        f'<a href="{app.builder.get_relative_uri(page.name, guide)}#{anchor}">'
        f"{escape(app.env.titles[guide].astext())}</a>"
        for guide, usage in sorted(_guides.items())
        if (anchor := _first_use(name, usage))
    ]


def _family(name: public.Name) -> object:
    """Classes are alike if they share a root class, and other names if they share a file."""
    bases = signatures.bases(name)
    return bases[-1] if bases else (name.value.__module__, inspect.isclass(name.value))


def _relatives(name: public.Name) -> dict[str, list[public.Name]]:
    """Each relative once, under the first label that fits it."""
    if name.owner:
        original = signatures.inherited_from(name)
        return {say("Inherited from"): [original] if original else []}
    if name.page in public.FRONTS:  # they are all on its page
        return {}
    usage = Usage()
    usage.read(name.docstring)
    tests = {
        say("Base classes"): lambda other: other in signatures.bases(name),
        say("Subclasses"): lambda other: name in signatures.bases(other),
        say("Of the same kind"): lambda other: _family(other) == _family(name),
        say("In the examples"): lambda other: other.path in usage.paths,
    }
    found = {label: [] for label in tests}
    for other in public.names():
        label = next((label for label, fits in tests.items() if fits(other)), None)
        if label and other != name:
            found[label].append(other)
    return found


def _links(app: Sphinx, page: Page, name: public.Name) -> str:
    rows = {say("Guides"): _guide_links(app, page, name)}
    for label, relatives in _relatives(name).items():
        rows[label] = [
            f'<a href="{signatures.url(page, each)}"><code>{signatures.label(each)}</code></a>'
            for each in relatives
        ]
    return "".join(
        f"<dt>{label}</dt><dd>{' '.join(links)}</dd>" for label, links in rows.items() if links
    )


def add_links(app: Sphinx, doctree: nodes.document, docname: str) -> None:
    for signature, name in signatures.on_page(doctree):
        if links := _links(app, Page(docname), name):
            heading = [] if name.owner else [nodes.rubric("See also", translate("See also"))]
            listing = nodes.raw("", f'<dl class="related">{links}</dl>', format="html")
            content = signature.parent[-1]
            first_member = content.first_child_matching_class(addnodes.desc)
            end = len(content) if first_member is None else first_member
            content[end:end] = [*heading, listing]


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", read_guide)
    app.connect("doctree-resolved", add_links, priority=700)
