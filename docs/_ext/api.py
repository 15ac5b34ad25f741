"""Write a page for each public name, and an overview for each module, from ``__all__``."""

import inspect
import os
import sys
from collections import defaultdict
from pathlib import Path

from sphinx.application import Sphinx

from docs._ext import front_pages
from docs._ext.usage import by_export
from doctests import inherited, public
from oarlock import _docstrings

# The order of the reference. A module that is not listed follows, under its own name.
TITLES = {
    "oarlock.optimizer": "Optimizers",
    "oarlock.optimizer.lr": "Learning rate schedulers",
    "oarlock.optimizer.functional": "Functional updates",
    "oarlock.torch": "PyTorch optimizers",
    "oarlock.paddle": "Paddle optimizers",
    "oarlock.regularizer": "Regularizers",
    "oarlock.amp": "Mixed precision",
    "oarlock.io": "Samplers",
    "oarlock": "Tensors and operators",
    "oarlock.nn": "Layers and gradient clipping",
    "oarlock.nn.functional": "Activations and losses",
    "oarlock.nn.initializer": "Initializers",
    "oarlock.static": "Static mode",
    "oarlock.static.nn": "Static layers",
    "oarlock.ir": "Intermediate representation",
    "oarlock.testing": "Operator checks",
    "oarlock.interop": "PyTorch interoperation",
    "oarlock.distributed": "Distributed training",
}
# The directive that draws the picture on a module's overview.
OVERVIEWS = {
    "oarlock.optimizer": ".. optimizer-table::\n\n.. paths::\n\n",
    "oarlock.optimizer.lr": ".. schedule-gallery::\n\n",
}


def _heading(text: str, rule: str = "=") -> str:
    return f"{text}\n{rule * len(text)}\n\n"


def _toctree(paths: list[str]) -> str:
    return ".. toctree::\n   :hidden:\n\n" + "".join(f"   {path}\n" for path in paths)


def _table(names: list[public.Name]) -> str:
    rows = (
        f"   * - :obj:`~{name.path}`\n     - {_docstrings.summary(name.docstring)}\n"
        for name in names
    )
    return ".. list-table::\n   :class: names\n\n" + "".join(rows) + "\n"


def _describe(name: public.Name) -> str:
    if not inspect.isclass(name.value):
        return f".. autofunction:: {name.short}\n\n"
    text = f".. autoclass:: {name.short}\n\n"
    for member in public.members(name):
        kind = "property" if isinstance(member.value, property) else "method"
        text += f"   .. auto{kind}:: {member.short}\n"
    return text + "\n"


def _name_page(name: public.Name) -> str:
    title = _heading(name.short.replace("_", r"\_"))
    return f"{title}.. currentmodule:: {name.parent}\n\n{_describe(name)}"


def _module_page(module: str, names: list[public.Name], own: list[public.Name]) -> str:
    opening = (
        _heading(TITLES.get(module, module))
        + f".. module:: {module}\n\n.. rst-class:: module\n\n``{module}``\n\n"
        + f"{inspect.getdoc(sys.modules[module]) or ''}\n\n"
    )
    if module in public.FRONTS:
        sections = front_pages.sections(module, _describe).items()
        return opening + "".join(_heading(title, "-") + text for title, text in sections)
    return opening + OVERVIEWS.get(module, "") + _table(names) + _toctree([x.path for x in own])


def _pages() -> dict[str, str]:
    own = defaultdict(list)
    for name in public.names():
        own[name.parent].append(name)
    modules = [module for module in {**TITLES, **own} if module in own]
    pages = {name.path: _name_page(name) for name in public.names() if name.page == name.path}
    pages["index"] = (
        _heading("API reference") + "Every public name, by module.\n\n" + _toctree(modules) + "\n"
    )
    for module in modules:
        offered = [name for path, name in by_export().items() if path.rpartition(".")[0] == module]
        pages[module] = _module_page(module, offered, own[module])
        pages["index"] += _heading(TITLES.get(module, module), "-")
        pages["index"] += f".. rst-class:: module\n\n:mod:`{module}`\n\n"
        pages["index"] += f".. currentmodule:: {module}\n\n{_table(offered)}"
    return pages


def write_pages(app: Sphinx) -> None:
    folder = Path(app.srcdir, "api")
    folder.mkdir(exist_ok=True)
    pages = _pages()
    for stale in folder.glob("*.rst"):
        if stale.stem not in pages:
            stale.unlink(missing_ok=True)
    # The languages build at the same time, so neither may see a half-written page.
    draft = folder / f"{os.getpid()}.draft"
    for name, text in pages.items():
        draft.write_text(text, "utf-8")
        draft.replace(folder / f"{name}.rst")


def adapt_example(
    app: Sphinx, what: str, path: str, value: object, _: object, lines: list[str]
) -> None:
    if member := inherited.members().get(path):
        lines[:] = [*inherited.docstring(member).splitlines(), ""]


def setup(app: Sphinx) -> None:
    app.setup_extension("docs._ext.advice")
    app.setup_extension("docs._ext.porting")
    app.setup_extension("docs._ext.front_pages")
    app.connect("autodoc-process-docstring", adapt_example, priority=100)
    app.connect("builder-inited", write_pages)
