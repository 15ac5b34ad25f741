"""Resolve a reference by any public path, or by a short name from another module."""

import builtins
import pkgutil

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util.nodes import make_refnode

from docs._ext.usage import by_export
from doctests import public


def paths(target: str) -> list[str]:
    """The documented paths that a target may mean, the likeliest first."""
    aliases = [
        name.path + target.removeprefix(path)
        for path, name in by_export().items()
        if f"{target}.".startswith(f"{path}.")
    ]
    return aliases + [each.path for each in public.documented() if each.path.endswith(f".{target}")]


def _is_foreign(target: str) -> bool:
    """Python's and NumPy's names are shown without a link, since no other host is consulted."""
    if target.startswith("numpy."):
        return pkgutil.resolve_name(target) is not None
    return hasattr(builtins, target)


def resolve(
    app: Sphinx, env: BuildEnvironment, node: pending_xref, content: nodes.Element
) -> nodes.Element | None:
    if node.get("refdomain") != "py":
        return None
    objects = env.domains.python_domain.objects
    for path in paths(node["reftarget"]):
        if found := objects.get(path):
            page = node.get("refdoc", env.docname)
            return make_refnode(app.builder, page, found.docname, found.node_id, content, path)
    return content if _is_foreign(node["reftarget"]) else None


def setup(app: Sphinx) -> None:
    app.connect("missing-reference", resolve)
