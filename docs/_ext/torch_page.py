"""The one page of ``oarlock.torch``: a table of its classes, what they share, then each name."""

import functools
import inspect
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable

from sphinx.application import Sphinx

from docs._ext.formulas import UPDATE_LEGEND
from doctests import docstrings, public, torch_classes
from oarlock import _docstrings
from oarlock.optimizer import Optimizer
from oarlock.torch._front import Front

COMPARISON = """\
Each class is a ``torch.optim.Optimizer``. One that PyTorch also has takes the same arguments, with
the same defaults. The module also offers PyTorch's own ``Optimizer``, ``lr_scheduler`` and
``swa_utils``. See :doc:`/guides/torch` for trainers, and for what differs from PyTorch.
"""
HEAD = ("Class", "In ``torch.optim``", "Same rule as", "Keys of ``state``", "Added options")
STATE = """\
Some keys appear only with the option or the shape that needs them, and master weights are kept as
``master``. The five added options end the list of shared parameters.
"""
SHARED = "These mean the same in every class that takes them.\n"


@functools.cache
def _shared() -> dict[str, _docstrings.Entry]:
    common = docstrings.parameters(public.Name("", Front))
    engine = {entry.name: entry for entry in docstrings.parameters(public.Name("", Optimizer))}
    return {entry.name: entry for entry in (*common, *map(engine.get, torch_classes.OPTIONS))}


def is_shared(entry: _docstrings.Entry) -> bool:
    """Whether the page's shared list says all that an entry does, given the class's signature."""
    shared = _shared().get(entry.name)
    return bool(shared) and (
        shared.description == entry.description and shared.default in (None, entry.default)
    )


def _errors(name: public.Name) -> list[_docstrings.Entry]:
    return _docstrings.entries("Raises", _docstrings.sections(name.docstring).get("Raises", ""))


@functools.cache
def _shared_errors() -> list[_docstrings.Entry]:
    classes = public.torch_optimizers()
    counts = Counter(entry for name in classes for entry in _errors(name))
    return [entry for entry, count in counts.items() if count > len(classes) / 2]


def _entries(entries: Iterable[_docstrings.Entry]) -> str:
    lines = []
    for entry in entries:
        default = f", default {entry.default}" if entry.default else ", optional" * entry.optional
        lines.append(f"{entry.name} : {entry.type}{default}" if entry.name else entry.type)
        lines.append(textwrap.indent(entry.description, "    "))
    return "\n".join(lines)


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"``{word}``" for word in words)


def _list_table(rows: Iterable[Iterable[str]], option: str) -> str:
    lines = ("   * - " + "\n     - ".join(row) + "\n" for row in rows)
    return f".. list-table::\n   {option}\n\n{''.join(lines)}\n"


def _options(name: public.Name) -> str:
    taken = torch_classes.options(name)
    lacking = [option for option in torch_classes.OPTIONS if option not in taken]
    if len(lacking) > len(taken):
        return _code(taken) or "No options"
    return f"All but {_code(lacking)}" if lacking else "All five"


def _row(name: public.Name) -> list[str]:
    same = torch_classes.same_rule(name)
    return [
        f":class:`{name.short}`",
        "\N{CHECK MARK}" * torch_classes.is_in_torch(name),
        f":class:`~{same.path}`" if same else "Its own rule",
        _code(torch_classes.state_keys(name)),
        _options(name),
    ]


def _members() -> str:
    """The members that their base class describes. The rest are as PyTorch describes them."""
    rows = (
        (f"``{word}``", _docstrings.summary(docstring))
        for word in _docstrings.members(Front)
        if word in vars(Front) and (docstring := vars(Front)[word].__doc__)
    )
    return _list_table(rows, ":class: names")


def sections(describe: Callable[[public.Name], str]) -> dict[str, str]:
    """The page's reStructuredText, by heading. ``describe`` gives that of one name."""
    classes = public.torch_optimizers()
    functions = [x for x in public.names() if x.page == public.TORCH and x not in classes]
    table = _list_table([HEAD, *map(_row, classes)], ":header-rows: 1")
    shared = "".join(
        f".. entries:: {title}\n\n{textwrap.indent(_entries(entries), '   ')}\n\n"
        for title, entries in (("Parameters", _shared().values()), ("Raises", _shared_errors()))
    )
    return {
        "The classes beside PyTorch's": f"{COMPARISON}\n{table}{STATE}\n",
        "Shared parameters": f"{SHARED}\n{shared}",
        "Shared members": f"The other methods are as PyTorch describes them.\n\n{_members()}",
        "Classes": f"{UPDATE_LEGEND}\n\n" + "".join(map(describe, classes)),
        "Functions": "".join(map(describe, functions)),
    }


def drop_shared(
    app: Sphinx, what: str, path: str, value: object, _: object, lines: list[str]
) -> None:
    """Leave in a class's lists only what the page has not said of all classes."""
    name = public.Name(path, value)
    if name.page != public.TORCH or not inspect.isclass(value):
        return
    parts = _docstrings.sections("\n".join(lines))
    parts["Parameters"] = _entries(x for x in docstrings.parameters(name) if not is_shared(x))
    parts["Raises"] = _entries(x for x in _errors(name) if x not in _shared_errors())
    opening = parts.pop("")
    rest = (f"{title}\n{'-' * len(title)}\n{text}" for title, text in parts.items() if text)
    lines[:] = [*"\n\n".join([opening, *rest]).splitlines(), ""]


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", drop_shared, priority=200)
