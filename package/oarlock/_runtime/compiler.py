"""The decorators that own Numba's options, so that no kernel has to repeat them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numba
from numba.core import ccallback, errors, extending

from oarlock._runtime.cache import DiskCache
from oarlock._runtime.fingerprint import Fingerprint, fingerprint

Function = TypeVar("Function", bound=Callable[..., Any])

# Python's error model tests every divisor for zero, which keeps a loop from vectorising.
_OPTIONS = {"error_model": "numpy"}
_registered: set[Any] = set()


def _named(function: Any) -> Fingerprint:
    """Return the identity of ``function``, and give its symbols a name that no other has."""
    identity = fingerprint(function)
    # Numba tells closures of one factory apart by a counter, which restarts in each process.
    function.__qualname__ = f"{function.__name__}_{identity.digest}"
    return identity


def kernel(function: Any = None, **options: Any) -> Any:
    """Compile ``function`` for the CPU at its first call; it runs without the GIL."""
    if function is None:
        return functools.partial(kernel, **options)
    cache = DiskCache(_named(function), options)
    options = {"nogil": True, **_OPTIONS, **options}
    dispatcher = numba.njit(no_cfunc_wrapper=True, **options)(function)
    dispatcher._cache = cache
    return dispatcher


def native(function: Any) -> Any:
    """Compile a function of int64 arguments now, for `memory.call` to run by its ``address``."""
    arguments = (numba.int64,) * function.__code__.co_argcount
    cache = DiskCache(_named(function))
    options = {**_OPTIONS, "forceinline": True, "_nrt": False}
    compiled: Any = ccallback.CFunc(function, (arguments, numba.void), {}, options)
    compiled._cache = cache
    compiled.compile()
    return compiled


def scalar(function: Function) -> Function:
    """Let kernels on the CPU and the GPU call ``function``, which stays plain Python."""
    if function.__closure__:
        _named(function)
    extending.register_jitable(function)
    return function


def foreign(function: Function) -> Function:
    """Make `scalar` a `frozen` function from outside the backend, and those that it calls."""
    if function not in _registered:
        _registered.add(function)
        extending.register_jitable(function)
        for helper in vars(function)["helpers"]:
            foreign(helper)
    return function


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Say what a `foreign` function may do, since Numba's error names only our own frames first."""
    try:
        yield
    except errors.NumbaError as error:
        raise TypeError(
            f"Numba cannot compile {name}, for the reason above; keep to arithmetic, comparisons, "
            "math and plain functions, and reach nothing through a class or an object"
        ) from error


class _Primitive(extending._Intrinsic):  # type: ignore[misc]
    body: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.body(*arguments)


def primitive(body: Callable[..., Any] | None = None) -> Callable[[Any], Any]:
    """Like Numba's ``intrinsic``; ``body`` does the same in Python, for the CUDA simulator."""

    def decorate(typer: Any) -> Any:
        made = _Primitive(typer.__name__, typer, prefer_literal=True)
        if body is not None:
            made.body = body
        made._register()
        return made

    return decorate


def on_gpu(context: Any) -> bool:
    """Say whether a primitive is being generated for CUDA."""
    return "CUDA" in type(context).__name__


def cpu_has(context: Any, feature: str) -> bool:
    """Say whether the CPU that code is being generated for has an LLVM feature, like ``f16c``."""
    return f"+{feature}" in context.codegen().magic_tuple()[2].split(",")
