"""The decorators that own Numba's options, so that no kernel has to repeat them."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar, cast, overload

import numba
from numba.core import caching, ccallback, errors, extending
from numba.core.base import BaseContext
from numba.core.compiler_lock import global_compiler_lock
from numba.core.cpu import CPUContext

from oarlock._runtime.assumptions import require, require_names
from oarlock._runtime.cache import DiskCache
from oarlock._runtime.fingerprint import Fingerprint, fingerprint
from oarlock._runtime.inlining import HelperCompiler

require_names(
    "Numba",
    "numba.core.compiler_lock:global_compiler_lock._lock",  # which `lazy` takes before a fork
    "numba.core.cpu:CPUTargetOptions._nrt",
    "numba.core.extending:_Intrinsic._register",
)

Function = TypeVar("Function", bound=Callable[..., object])

# Python's error model tests every divisor for zero, which keeps a loop from vectorising.
_OPTIONS = {"error_model": "numpy"}
_HELPER_OPTIONS: dict[str, Any] = {"cpu": {"pipeline_class": HelperCompiler}, "gpu": {}}
_registered: set[Callable[..., object]] = set()


class Native(Protocol):
    """A compiled C function of int64 arguments."""

    @property
    def address(self) -> int: ...

    def ctypes(self, *arguments: int) -> None:
        """Call it from Python, without the GIL."""

    def inspect_llvm(self) -> str: ...


def _named(function: Callable[..., object]) -> Fingerprint:
    """Return the identity of ``function``, and give its symbols a name that no other has."""
    identity = fingerprint(function)
    # Numba tells closures of one factory apart by a counter, which restarts in each process.
    function.__qualname__ = f"{function.__name__}_{identity.digest}"
    return identity


def _use_cache(owner: object, cache: DiskCache) -> None:
    """Replace the cache of one of Numba's compiled functions."""
    default = getattr(owner, "_cache", None)
    what = f"a {type(owner).__name__} keeps its cache in _cache"
    require(isinstance(default, caching.NullCache), what, "Numba")
    vars(owner)["_cache"] = cache


@overload
def kernel(function: Function, **options: object) -> Function: ...
@overload
def kernel(function: None = None, **options: object) -> Callable[[Function], Function]: ...
def kernel(function: Callable[..., object] | None = None, **options: object) -> object:
    """Compile ``function`` for the CPU at its first call; it runs without the GIL."""
    if function is None:
        return functools.partial(kernel, **options)
    cache = DiskCache(_named(function), options)
    options = {"nogil": True, **_OPTIONS, **options}
    dispatcher = numba.njit(no_cfunc_wrapper=True, **options)(function)
    _use_cache(dispatcher, cache)
    return dispatcher


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Spare a compilation the collector's many passes. A fork waits for the lock."""
    with global_compiler_lock, contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


def native(function: Callable[..., object]) -> Native:
    """Compile a function of int64 arguments now, for `memory.call` to run by its ``address``."""
    arguments = (numba.int64,) * function.__code__.co_argcount
    cache = DiskCache(_named(function))
    options = {**_OPTIONS, "forceinline": True, "_nrt": False}
    callback = ccallback.CFunc(function, (arguments, numba.void), {}, options)
    _use_cache(callback, cache)
    with _collector_paused():
        callback.compile()
    return cast(Native, callback)


def scalar(function: Function) -> Function:
    """Let kernels on the CPU and the GPU call ``function``, which stays plain Python."""
    if function.__closure__ or function.__name__ == "<lambda>":
        _named(function)
    implements(function)(lambda *arguments, **keywords: function)
    return function


def implements(function: Callable[..., object]) -> Callable[[Function], Function]:
    """Decorate what gives kernels their version of ``function``, from its arguments' types."""

    def register(version_for: Function) -> Function:
        for target, options in _HELPER_OPTIONS.items():
            extending.overload(function, options, strict=False, target=target)(version_for)
        return version_for

    return register


def foreign(function: Function) -> Function:
    """Let kernels call a `frozen` function from elsewhere, and those that it calls."""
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


class Intrinsic(Protocol):
    """A function that emits its own LLVM code."""

    _name: str

    def __call__(self, *arguments: object) -> Any: ...


class _Primitive(extending._Intrinsic):  # type: ignore[misc]
    body: Callable[..., object]

    def __call__(self, *arguments: object) -> Any:
        return self.body(*arguments)


def _with_shared_emitters(typer: Callable[..., Any]) -> Callable[..., object]:
    """Make a typer give every target the same emitter for one signature.

    Numba before 0.67 remembers only the latest, which the other target cannot then find.
    """
    emitters: dict[object, object] = {}

    @functools.wraps(typer)
    def shared(*arguments: object, **keywords: object) -> object:
        typed = typer(*arguments, **keywords)
        if typed is None:
            return None
        signature, emit = typed
        return signature, emitters.setdefault(signature.args, emit)

    return shared


def primitive(
    body: Callable[..., object] | None = None,
) -> Callable[[Callable[..., object]], Intrinsic]:
    """Like Numba's ``intrinsic``; ``body`` does the same in Python, for the CUDA simulator."""

    def decorate(typer: Callable[..., object]) -> Intrinsic:
        made = _Primitive(typer.__name__, _with_shared_emitters(typer), prefer_literal=True)
        # Primitives are renamed through it, and a fingerprint tells them apart by their repr.
        name = getattr(made, "_name", None)
        require(name == typer.__name__ and name in repr(made), "an intrinsic has a _name", "Numba")
        if body is not None:
            made.body = body
        made._register()
        return cast(Intrinsic, made)

    return decorate


def on_gpu(context: BaseContext) -> bool:
    """Say whether a primitive is being generated for CUDA."""
    cuda = "CUDA" in type(context).__name__
    require(cuda or isinstance(context, CPUContext), "a GPU's context is named CUDA", "Numba")
    return cuda


def cpu_has(context: BaseContext, feature: str) -> bool:
    """Say whether the CPU that code is being generated for has an LLVM feature, like ``f16c``."""
    features = str(context.codegen().magic_tuple()[-1]).split(",")
    signed = all(each[:1] in ("+", "-", "") for each in features)
    require(signed, "a code generator's magic_tuple ends with the CPU's features", "Numba")
    return f"+{feature}" in features
