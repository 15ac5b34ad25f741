"""Find what a series of examples uses, without running them."""

import ast
import doctest
import functools
from dataclasses import dataclass, field

from doctests import public


@functools.cache
def by_export() -> dict[str, public.Name]:
    """The documented name that each public path stands for."""
    canonical = {id(name.value): name for name in public.names()}
    return {path: canonical[id(value)] for path, value in public.exports().items()}


@dataclass
class Usage:
    """The public paths and the attributes in use, each with the anchor of its first use."""

    paths: dict[str, str] = field(default_factory=dict)
    attributes: dict[str, str] = field(default_factory=dict)
    imports: dict[str, str] = field(default_factory=dict)

    def read(self, text: str, anchor: str = "") -> None:
        """Add the examples of a text, which see the imports of the texts before it."""
        source = "".join(each.source for each in doctest.DocTestParser().get_examples(text))
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                self.imports |= {each.asname: each.name for each in node.names if each.asname}
            elif isinstance(node, ast.ImportFrom):
                for each in node.names:
                    self.imports[each.asname or each.name] = f"{node.module}.{each.name}"
            elif name := by_export().get(self._path(node)):
                self.paths.setdefault(name.path, anchor)
            elif isinstance(node, ast.Attribute):
                self.attributes.setdefault(node.attr, anchor)

    def _path(self, node: ast.AST) -> str:
        if isinstance(node, ast.Attribute):
            return f"{self._path(node.value)}.{node.attr}"
        return self.imports.get(node.id, node.id) if isinstance(node, ast.Name) else ""
