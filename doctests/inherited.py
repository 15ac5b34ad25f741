"""Adapt the examples of ``Optimizer``'s methods to each optimizer, and run them for the output."""

import contextlib
import doctest
import functools
import inspect
import io
import re

from doctests import public
from oarlock.optimizer import Optimizer

_CONSTRUCTOR = re.compile(r"(?<=ol\.optimizer\.)[A-Z]\w*(?=\()")
_STEP = re.compile(r"^>>> (.+)\.backward\(\)\n>>> opt\.step\(\)$", re.MULTILINE)
_STEP_WITH_CLOSURE = r""">>> def closure():
...     loss = \1
...     loss.backward()
...     return loss
>>> loss = opt.step(closure)"""
#: Arguments without which one step would be too small to show.
_FURTHER = {"Prodigy": ", d0=1.0"}
_PROMPT = re.compile(r"^(?=>>> )", re.MULTILINE)


@functools.cache
def members() -> dict[str, public.Name]:
    """Each member of an optimizer that has the base class's docstring, by path."""
    return {
        member.path: member
        for name in public.optimizers()
        for member in public.members(name)
        if hasattr(Optimizer, member.short)
        and member.docstring == inspect.getdoc(getattr(Optimizer, member.short))
    }


def takes_closure(optimizer: public.Name) -> bool:
    return "closure" in inspect.signature(optimizer.value.step).parameters


def _with_output(session: str, refusal: tuple[type[Exception], ...]) -> str:
    """Run a session and write in what it prints. A refusal is shown, and ends the session."""
    scope: dict[str, object] = {}
    shown = io.StringIO()
    for example in doctest.DocTestParser().get_examples(session):
        shown.write(">>> " + "\n... ".join(example.source.splitlines()) + "\n")
        try:
            with contextlib.redirect_stdout(shown):
                exec(compile(example.source, "<example>", "single"), scope)
        except refusal as error:
            shown.write(f"Traceback (most recent call last):\n{type(error).__name__}: {error}\n")
            break
    return shown.getvalue()


@functools.cache
def docstring(member: public.Name) -> str:
    """The member's docstring, with an example that uses the optimizer whose member it is."""
    description, session = _PROMPT.split(member.docstring, maxsplit=1)
    session = _CONSTRUCTOR.sub(member.owner.short, session)
    session = session.replace(
        ", parameters=", _FURTHER.get(member.owner.short, "") + ", parameters="
    )
    if not takes_closure(member.owner):
        return description + _with_output(session, refusal=())
    # Such an optimizer refuses every other way to take a step, and its page should say so.
    return description + _with_output(_STEP.sub(_STEP_WITH_CLOSURE, session), (TypeError,))
