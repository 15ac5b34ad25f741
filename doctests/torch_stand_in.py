"""Just enough of torch to import ``oarlock.torch`` and read its docstrings and signatures."""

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
        is_class = name[0].isupper()
        value = type(name, (), {"__module__": self.__name__}) if is_class else _Anything(name)
        setattr(self, name, value)
        return value

    def __call__(self, decorated: object = None) -> object:
        """Serve as a decorator that does nothing, with or without brackets."""
        return self if decorated is None else decorated


@contextlib.contextmanager
def if_absent() -> Iterator[None]:
    """Stand in for a torch that is not installed, and then leave, so that no example can use it."""
    if importlib.util.find_spec("torch"):
        yield
        return
    torch = _Anything("torch")
    sys.modules.update({"torch": torch, "torch.optim": torch.optim})
    try:
        yield
    finally:
        del sys.modules["torch"], sys.modules["torch.optim"]
