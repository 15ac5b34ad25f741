"""Whether operations record gradients, and whether they run now or join a program."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, Self, TypeVar, overload

from oarlock.ir import Program

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

#: How many `no_grad` blocks this thread or task is inside.
pauses = ContextVar("pauses", default=0)
#: The main and startup programs of the innermost `program_guard`.
guarded: ContextVar[tuple[Program, Program] | None] = ContextVar("guarded", default=None)
default_programs = (Program(), Program())
static = False


class no_grad:
    """Disable gradient computation, as a context manager or a decorator.

    Results computed inside it have ``stop_gradient=True`` and keep no graph, which saves memory in
    inference and evaluation. It affects only the thread that enters it.

    Parameters
    ----------
    function : callable, optional
        The function to decorate, for ``@no_grad`` without parentheses.

    Examples
    --------
    >>> import oarlock as ol
    >>> w = ol.Parameter([1.0, 2.0])
    >>> with ol.no_grad():
    ...     y = w * 2
    >>> y.stop_gradient, (w * 2).stop_gradient
    (True, False)
    """

    @overload
    def __new__(cls, function: None = None) -> Self: ...
    @overload
    def __new__(cls, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]: ...  # type: ignore[misc]
    def __new__(cls, function: Callable[..., object] | None = None) -> Any:
        context = object.__new__(cls)
        return context if function is None else context(function)

    def __enter__(self) -> None:
        pauses.set(pauses.get() + 1)

    def __exit__(self, *exception: object) -> None:
        pauses.set(pauses.get() - 1)

    def __call__(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        if not callable(function):
            raise TypeError(f"no_grad decorates a function, not {function!r}")

        @functools.wraps(function)
        def paused(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            with self:
                return function(*args, **kwargs)

        # A generator's body runs after the call, and the caller's code runs between its items.
        @functools.wraps(function)
        def paused_generator(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
            generator: Any = function(*args, **kwargs)
            resume, value = generator.send, None
            while True:
                try:
                    with self:
                        item = resume(value)
                except StopIteration as end:
                    return end.value
                try:
                    resume, value = generator.send, (yield item)
                except BaseException as error:
                    resume, value = generator.throw, error

        return paused_generator if inspect.isgeneratorfunction(function) else paused
