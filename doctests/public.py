"""Discover the public API from ``__all__``, for the site's pages and for the gates alike."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import oarlock
from doctests import stand_in
from oarlock import _docstrings

ROOT = Path(__file__).parents[1]
TORCH, PADDLE = "oarlock.torch", "oarlock.paddle"
#: The modules whose names share one page, since their framework documents their methods.
FRONTS = (TORCH, PADDLE)

with stand_in.if_absent("torch", "optim"), stand_in.if_absent("paddle", "optimizer"):
    for _front in FRONTS:
        importlib.import_module(_front)


@dataclass(frozen=True)
class Name:
    """A public class, function, method or property, under the path that its page uses."""

    path: str
    value: object
    owner: "Name | None" = None

    @property
    def short(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def parent(self) -> str:
        return self.path.rpartition(".")[0]

    @property
    def page(self) -> str:
        """The page that shows it, in the folder ``api``."""
        if self.owner:
            return self.owner.page
        return self.parent if self.parent in FRONTS else self.path

    @property
    def docstring(self) -> str:
        # A class does not inherit its base's description, but an overriding method does.
        if inspect.isclass(self.value):
            return inspect.cleandoc(self.value.__doc__ or "")
        return inspect.getdoc(self.value) or ""


def _modules(package: ModuleType) -> Iterator[ModuleType]:
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", ())):
        if not found.name.startswith("_"):
            yield from _modules(importlib.import_module(f"{package.__name__}.{found.name}"))


@functools.cache
def exports() -> dict[str, object]:
    """Every path by which an ``__all__`` offers a class or a function."""
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in _modules(oarlock)
        for name in sorted(getattr(module, "__all__", ()))
        if callable(getattr(module, name))
    }


@functools.cache
def names() -> list[Name]:
    """Each public class and function once: by its shortest path, then by where it is defined."""

    def distance(name: Name) -> tuple[int, bool]:
        return name.path.count("."), not name.value.__module__.startswith(name.parent)

    candidates = [Name(path, value) for path, value in exports().items()]
    chosen = {id(name.value): name for name in sorted(candidates, key=distance)[::-1]}
    return [name for name in candidates if chosen[id(name.value)] is name]


def members(name: Name) -> list[Name]:
    """A class's public methods and properties, its own first, then the inherited ones."""
    found = _docstrings.members(name.value)
    if name.page in FRONTS:  # only those that it describes itself
        own = vars(name.value)
        found = [each for each in found if each in own and own[each].__doc__]
    return [Name(f"{name.path}.{each}", getattr(name.value, each), name) for each in found]


@functools.cache
def documented() -> list[Name]:
    """Every name and member, a shared docstring counted once, on the class nearest its source."""
    found = {}
    for name in sorted(names(), key=lambda name: len(getattr(name.value, "__mro__", ()))):
        for member in members(name):
            found.setdefault((member.short, member.docstring or member.path), member)
    return [*names(), *found.values()]


def _subclasses(path: str) -> list[Name]:
    base = exports().get(path)
    return [name for name in names() if base in getattr(name.value, "__mro__", ())[1:]]


def optimizers() -> list[Name]:
    """Every public optimizer but the base class."""
    return _subclasses("oarlock.optimizer.Optimizer")


def front_optimizers(*modules: str) -> list[Name]:
    """Every class of some of `FRONTS`."""
    return [name for name in names() if name.page in modules and inspect.isclass(name.value)]


def schedulers() -> list[Name]:
    """Every public scheduler but the base class."""
    return _subclasses("oarlock.optimizer.lr.LRScheduler")
