"""Just enough of torch or Paddle to import our module for it, and read its docstrings."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from types import ModuleType


class _Anything(ModuleType):
    """A module that has every name: an empty class if it is capitalized, or else such a module."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        if name[0].isupper():
            value = type(name, (), {"__module__": self.__name__})
        else:
            value = _Anything(f"{self.__name__}.{name}")
        setattr(self, name, value)
        return value

    def __call__(self, decorated: object = None) -> object:
        """Serve as a decorator that does nothing, with or without brackets."""
        return self if decorated is None else decorated


@contextlib.contextmanager
def if_absent(framework: str, optimizers: str) -> Iterator[None]:
    """Stand in for a framework that is not installed, and then leave, so no example can use it."""
    if importlib.util.find_spec(framework):
        yield
        return
    module = _Anything(framework)
    modules = {framework: module, f"{framework}.{optimizers}": getattr(module, optimizers)}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
