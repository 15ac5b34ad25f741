"""What the tables of ``oarlock.torch`` and ``oarlock.paddle`` say of each class, read from it."""

import inspect
import re

from doctests import public
from doctests.public import Name
from oarlock.paddle import _front as paddle_front
from oarlock.torch._front import _OWN
from oarlock.torch._lbfgs import state as lbfgs_state

#: The options that Oarlock adds to each framework's.
OPTIONS = {public.TORCH: _OWN, public.PADDLE: paddle_front.OPTIONS}

_SAME_RULE = re.compile(r"rule\s+is\s+that\s+of\s+:class:`~?([\w.]+)`")


def is_in_torch(name: Name) -> bool:
    """Whether ``torch.optim`` has a class of this name."""
    return name.docstring.startswith("PyTorch's ")


def same_rule(name: Name) -> Name | None:
    """The class of ``oarlock.optimizer`` whose rule it has, unless it has its own."""
    found = _SAME_RULE.search(name.docstring)
    return {each.path: each for each in public.optimizers()}[found[1]] if found else None


def options(name: Name) -> list[str]:
    """Those of Oarlock's options that it takes."""
    taken = inspect.signature(name.value).parameters
    return [option for option in OPTIONS[name.page] if option in taken]


def state_keys(name: Name) -> list[str]:
    """Every key that the state of a float32 parameter can have."""
    cls = name.value
    if name.page == public.PADDLE:
        return [] if name.short == "LBFGS" else cls._format.names
    if name.short == "LBFGS":  # its state is not in slots
        return [*lbfgs_state.COUNTS, *lbfgs_state._PROGRESS]
    # A core may leave some parameters to another rule, which its own file then holds.
    others = inspect.getmembers(inspect.getmodule(cls._core_type), inspect.isclass)
    rules = [each for _, each in others if each.__module__ == cls._core_type.__module__]
    slots = [slot for rule in (cls._core_type, *rules) for slot in getattr(rule, "slots", ())]
    keys = (cls._state_keys.get(s.name, s.name) for s in slots if s.per != "optimizer")
    return ["step"] * cls._counts_steps + list(dict.fromkeys(keys))
