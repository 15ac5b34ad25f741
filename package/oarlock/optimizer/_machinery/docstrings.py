"""Completing an optimizer's docstring with the arguments that all optimizers share."""

import inspect
import re

_SECTION = re.compile(r"(?<=Parameters\n----------\n).*?(?=\n\n|\Z)", re.DOTALL)
_NO_EFFECT = {
    "use_multi_tensor": "use_multi_tensor : bool, default False\n"
    "    Has no effect: all parameters are always updated in one pass."
}


def _entries(docstring: str) -> dict[str, str]:
    section = _SECTION.search(docstring)
    entries = re.split(r"\n(?=\S)", section[0]) if section else []
    return {entry.partition(" ")[0]: entry for entry in entries}


def complete(cls: type, model: type = object) -> None:
    """Describe each argument that the docstring leaves out as the nearest base class does.

    Any that none describes is taken from ``model`` and its bases.
    """
    if not cls.__doc__:
        return
    known = dict(_NO_EFFECT)
    for base in reversed(cls.__mro__ + model.__mro__):
        if base.__module__.startswith("oarlock."):
            known |= _entries(inspect.cleandoc(base.__doc__ or ""))
    lines = []
    for name, argument in inspect.signature(cls).parameters.items():
        absent = ", optional" if argument.default is None else f", default {argument.default!r}"
        default = "" if argument.default is argument.empty else absent
        header, _, text = known[name].partition("\n")
        lines.append(f"{re.sub(r', (default .*|optional)$', '', header)}{default}\n{text}")
    cls.__doc__ = _SECTION.sub(lambda _: "\n".join(lines), inspect.cleandoc(cls.__doc__))
