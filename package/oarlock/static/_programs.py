"""Which program operations join, and its inputs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import SupportsIndex

from oarlock._dtypes import float32
from oarlock.autograd import _mode
from oarlock.ir import UNKNOWN, DTypeLike, Program, Type
from oarlock.ops._operands import integers
from oarlock.tensor import Tensor
from oarlock.tensor._convert import as_dtype
from oarlock.tensor._types import Integers


def check_program(name: str, program: object) -> Program:
    if not isinstance(program, Program):
        raise TypeError(f"{name} must be a Program, not {type(program).__name__}")
    return program


def enable_static() -> None:
    """Switch to static graph mode, in every thread.

    Operations are then appended to the default main program, for an
    :class:`~oarlock.static.Executor` to run later.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.enable_static()
    >>> ol.ones([2]) + 1
    Tensor(shape=[2], dtype=float32, stop_gradient=True)
    >>> ol.disable_static()
    """
    _mode.static = True


def disable_static() -> None:
    """Switch to eager (dynamic graph) mode, the default, in which operations run at once.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.enable_static()
    >>> ol.disable_static()
    >>> (ol.ones([2]) + 1).tolist()
    [2.0, 2.0]
    """
    _mode.static = False


def default_main_program() -> Program:
    """Return the default main program, to which operations are appended in static mode.

    Inside :func:`~oarlock.static.program_guard` it is the guard's program, and otherwise a global
    one.

    Examples
    --------
    >>> import oarlock as ol
    >>> program = ol.static.Program()
    >>> with ol.static.program_guard(program):
    ...     ol.static.default_main_program() is program
    True
    """
    return (_mode.guarded.get() or _mode.default_programs)[0]


def default_startup_program() -> Program:
    """Return the startup program, which is empty: parameters get their values as they are made.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.static.Executor().run(ol.static.default_startup_program())
    []
    """
    return (_mode.guarded.get() or _mode.default_programs)[1]


@contextlib.contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[None]:
    """Set the default main program inside a ``with`` block, in this thread.

    Operations in the block are appended to it, with or without :func:`~oarlock.enable_static`.

    Parameters
    ----------
    main_program : Program
        The program to which operations are appended.
    startup_program : Program, optional
        The default startup program inside the block. By default it is unchanged.

    Raises
    ------
    TypeError
        If an argument is not a Program.

    Examples
    --------
    >>> import oarlock as ol
    >>> program = ol.static.Program()
    >>> with ol.static.program_guard(program):
    ...     y = ol.ones([2]) * 3
    >>> ol.static.Executor().run(program, fetch_list=[y])
    [array([3., 3.], dtype=float32)]
    """
    main = check_program("main_program", main_program)
    startup = default_startup_program() if startup_program is None else startup_program
    token = _mode.guarded.set((main, check_program("startup_program", startup)))
    try:
        yield
    finally:
        _mode.guarded.reset(token)


def data(
    name: str, shape: Integers | Sequence[SupportsIndex | None], dtype: DTypeLike | None = None
) -> Tensor:
    """Declare an input (a placeholder) of the program, to be given in each run's ``feed``.

    Parameters
    ----------
    name : str
        Its key in ``feed``.
    shape : sequence of int
        The length of each axis; None or -1 where it may vary between runs.
    dtype : str or dtype, optional
        The data type: a float type, an integer type or bool. By default, float32.

    Raises
    ------
    RuntimeError
        If it is called in eager mode, outside ``program_guard``.
    ValueError
        If the program has an input of this name already.

    Examples
    --------
    >>> import oarlock as ol
    >>> with ol.static.program_guard(ol.static.Program()):
    ...     ol.static.data("images", [None, 8, 8])
    Tensor(shape=[-1, 8, 8], dtype=float32, stop_gradient=True)
    """
    if not (_mode.static or _mode.guarded.get()):
        raise RuntimeError("data() needs static mode; call enable_static() or use program_guard")
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {name!r}")
    program = default_main_program()
    if any(op._name == "data" and op._attributes["name"] == name for op in program._ops):
        raise ValueError(f"the program has an input named {name!r} already; choose another name")
    if isinstance(shape, list | tuple):
        shape = [UNKNOWN if length is None else length for length in shape]
    kind = Type(
        integers("shape", shape, at_least=-1), float32 if dtype is None else as_dtype(dtype)
    )
    tensor = Tensor.__new__(Tensor)._become_leaf(kind, "data")
    tensor.name = name
    tensor._op._attributes = {"name": name}
    tensor._op._program = program
    program._append(tensor._op)
    return tensor
