"""The one page of each framework's module: a table of its classes, what they share, each name."""

import functools
import inspect
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sphinx.application import Sphinx

from docs._ext.formulas import UPDATE_LEGEND
from doctests import docstrings, front_classes, public
from oarlock import _docstrings
from oarlock.optimizer import Optimizer
from oarlock.paddle import _front as paddle_front
from oarlock.paddle._fused import FusedFront
from oarlock.torch import _front as torch_front


@dataclass(frozen=True)
class Text:
    """What one module's page says in its own words, and where it finds the rest."""

    #: The classes whose docstrings have the shared parameters, and the shared members.
    base: type
    with_members: type
    heading: str
    opening: str
    #: The head of the column of state keys, and the note below the table.
    keys: str
    note: str
    members: str


TEXTS = {
    public.TORCH: Text(
        base=torch_front.Front,
        with_members=torch_front.Front,
        heading="The classes beside PyTorch's",
        opening="""\
Each class is a ``torch.optim.Optimizer``. One that PyTorch also has takes the same arguments, with
the same defaults. The module also offers PyTorch's own ``Optimizer``, ``lr_scheduler`` and
``swa_utils``. See :doc:`/guides/torch` for trainers, and for what differs from PyTorch.
""",
        keys="Keys of ``state``",
        note="""\
Some keys appear only with the option or the shape that needs them, and the bits that a 16-bit
weight lacks are ``master_low``. The added options end the list of shared parameters.
""",
        members="The other methods are as PyTorch describes them.",
    ),
    public.PADDLE: Text(
        base=paddle_front.Front,
        with_members=FusedFront,
        heading="The classes beside Paddle's",
        opening="""\
Each class is a subclass of its namesake in ``paddle.optimizer``, and takes the same arguments, with
the same defaults. The module also offers Paddle's own ``Optimizer`` and ``lr``. See
:doc:`/guides/paddle` for ``paddle.Model``, saved runs and what differs from Paddle.
""",
        keys="Accumulators",
        note="""\
A key of the state dict joins a parameter's name to an accumulator's, as in
``linear_0.w_0_moment1_0``. The added options end the list of shared parameters. They are
keyword-only, except where Paddle's class has them too.
""",
        members="The other methods are as Paddle describes them.",
    ),
}
SHARED = "These mean the same in every class that takes them.\n"


@functools.cache
def _shared(module: str) -> dict[str, _docstrings.Entry]:
    common = docstrings.parameters(public.Name("", TEXTS[module].base))
    engine = docstrings.parameters(public.Name("", Optimizer))
    known = {entry.name: entry for entry in (*engine, *common)}
    options = front_classes.OPTIONS[module]
    own = [entry.name for entry in common if entry.name not in options]
    return {name: known[name] for name in (*own, *options)}


def is_shared(module: str, entry: _docstrings.Entry) -> bool:
    """Whether the page's shared list says all that an entry does, given the class's signature."""
    shared = _shared(module).get(entry.name)
    return bool(shared) and (
        shared.description == entry.description and shared.default in (None, entry.default)
    )


def _errors(name: public.Name) -> list[_docstrings.Entry]:
    return _docstrings.entries("Raises", _docstrings.sections(name.docstring).get("Raises", ""))


@functools.cache
def _shared_errors(module: str) -> list[_docstrings.Entry]:
    classes = public.front_optimizers(module)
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
    taken = front_classes.options(name)
    lacking = [option for option in front_classes.OPTIONS[name.page] if option not in taken]
    if len(lacking) > len(taken):
        return _code(taken) or "No options"
    return f"All but {_code(lacking)}" if lacking else "All options"


def _row(name: public.Name) -> dict[str, str]:
    """The cells of a class, by the heads of their columns."""
    same = front_classes.same_rule(name)
    cells = {"Class": f":class:`{name.short}`"}
    if name.page == public.TORCH:
        cells["In ``torch.optim``"] = "\N{CHECK MARK}" * front_classes.is_in_torch(name)
    return cells | {
        "Same rule as": f":class:`~{same.path}`" if same else "Its own rule",
        TEXTS[name.page].keys: _code(front_classes.state_keys(name)),
        "Added options": _options(name),
    }


def _members(base: type) -> str:
    """The members that their base class describes. The framework describes the rest."""
    rows = (
        (f"``{word}``", _docstrings.summary(docstring))
        for word in _docstrings.members(base)
        if word in vars(base) and (docstring := vars(base)[word].__doc__)
    )
    return _list_table(rows, ":class: names")


def sections(module: str, describe: Callable[[public.Name], str]) -> dict[str, str]:
    """A page's reStructuredText, by heading. ``describe`` gives that of one name."""
    text, classes = TEXTS[module], public.front_optimizers(module)
    functions = [x for x in public.names() if x.page == module and x not in classes]
    rows = list(map(_row, classes))
    table = _list_table([rows[0], *(row.values() for row in rows)], ":header-rows: 1")
    lists = {"Parameters": _shared(module).values(), "Raises": _shared_errors(module)}
    shared = "".join(
        f".. entries:: {title}\n\n{textwrap.indent(_entries(entries), '   ')}\n\n"
        for title, entries in lists.items()
    )
    legend = f"{UPDATE_LEGEND}\n\n" * any(".. math::" in name.docstring for name in classes)
    found = {
        text.heading: f"{text.opening}\n{table}{text.note}\n",
        "Shared parameters": f"{SHARED}\n{shared}",
        "Shared members": f"{text.members}\n\n{_members(text.with_members)}",
        "Classes": legend + "".join(map(describe, classes)),
        "Functions": "".join(map(describe, functions)),
    }
    return {heading: body for heading, body in found.items() if body}


def drop_shared(
    app: Sphinx, what: str, path: str, value: object, _: object, lines: list[str]
) -> None:
    """Leave in a class's lists only what the page has not said of all classes."""
    name = public.Name(path, value)
    if name.page not in public.FRONTS or not inspect.isclass(value):
        return
    parts = _docstrings.sections("\n".join(lines))
    own = (x for x in docstrings.parameters(name) if not is_shared(name.page, x))
    parts["Parameters"] = _entries(own)
    parts["Raises"] = _entries(x for x in _errors(name) if x not in _shared_errors(name.page))
    opening = parts.pop("")
    rest = (f"{title}\n{'-' * len(title)}\n{text}" for title, text in parts.items() if text)
    lines[:] = [*"\n\n".join([opening, *rest]).splitlines(), ""]


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", drop_shared, priority=200)
