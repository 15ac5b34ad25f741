"""Hold each public docstring to its signature, and to having an example that checks something."""

import inspect
import re
from collections.abc import Iterator

from doctests.examples import Session
from doctests.public import Name
from oarlock import _docstrings

_STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def has_checked_example(name: Name) -> bool:
    """Whether an example uses the name and prints something; a member may use its class's."""
    use = re.compile(rf"\.{name.short}\b" if name.owner else rf"\b{name.short}\b")
    for holder in filter(None, (name, name.owner)):
        examples = Session(holder.path, holder.docstring).examples
        if any(each.want for each in examples) and any(use.search(e.source) for e in examples):
            return bool(name.docstring)
    return False


def parameters(name: Name) -> list[_docstrings.Entry]:
    """The entries of the docstring's Parameters section."""
    text = _docstrings.sections(name.docstring).get("Parameters", "")
    return _docstrings.entries("Parameters", text)


def _arguments(name: Name) -> list[inspect.Parameter]:
    """What a caller passes: not a method's first parameter, whatever it is called."""
    found = list(inspect.signature(name.value).parameters.values())
    stored = inspect.getattr_static(name.owner.value, name.short) if name.owner else None
    return found[1:] if inspect.isfunction(stored) else found


def signature_problems(name: Name) -> Iterator[str]:
    """Yield each way in which the Parameters section disagrees with the signature."""
    if isinstance(name.value, property):
        return
    actual = {
        _STARS.get(parameter.kind, "") + parameter.name: parameter.default
        for parameter in _arguments(name)
    }
    listed = [
        (word.replace("\\", ""), entry)
        for entry in parameters(name)
        for word in entry.name.split(", ")
    ]
    if [word for word, _ in listed] != list(actual):
        yield f"documents {[word for word, _ in listed]} but takes {list(actual)}"
        return
    for word, entry in listed:
        if not entry.type or not entry.description:
            yield f"{word} needs a type and a description"
        shown = "None" if entry.optional else entry.default
        if not _states(shown, actual[word]):
            has = "is required" if actual[word] is inspect.Parameter.empty else repr(actual[word])
            yield f"{word}: the docstring's default is {shown}, but the signature's {has}"


def _states(shown: str | None, default: object) -> bool:
    if shown is None or default is inspect.Parameter.empty:
        return shown is None and default is inspect.Parameter.empty
    if isinstance(default, float) and re.fullmatch(r"-?[\d.]+(e-?\d+)?", shown):
        return float(shown) == default
    return shown.replace('"', "'") == repr(default)
