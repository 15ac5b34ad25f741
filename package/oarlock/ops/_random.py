"""Random tensors. A seed gives the same values on every place; a program draws anew each run."""

import functools
from collections.abc import Callable

import numpy as np

from oarlock import _checks, random
from oarlock._dtypes import COMPUTE, Array, DType, bfloat16, float32, int64
from oarlock._runtime import devices, lazy
from oarlock.autograd._apply import apply
from oarlock.autograd._primitive import Formula, Primitive
from oarlock.ir import Dims, DTypeLike
from oarlock.ops._operands import integers
from oarlock.random import GeneratorLike
from oarlock.tensor._convert import as_dtype, convert
from oarlock.tensor._tensor import Tensor
from oarlock.tensor._types import Integers

_DRAWS = "_kernels.operations.draws"


@functools.lru_cache(256)
def _extremes(dtype: DType, low: float, high: float) -> tuple[float, float]:
    """Return the first and the last number of a type from ``low`` to below ``high``."""
    if not np.isfinite(convert(np.array([low, high, high - low]), dtype)).all():
        raise ValueError(f"the interval from {low} to {high} is too wide for {dtype}")
    first, last = dtype.type(low), dtype.type(high)
    if low < high:
        if float(first) < low:
            first = np.nextafter(first, dtype.type(np.inf))
        if float(last) >= high:
            last = np.nextafter(last, dtype.type(-np.inf))
    if first > last:
        raise ValueError(f"{dtype} has no number from {low} to below {high}; use a wider dtype")
    return float(first), float(last)


def draw_uniform(
    generator: GeneratorLike | None, shape: Dims, dtype: DType, low: float, high: float
) -> Array:
    """Return a host array whose values are within the interval, even once they are rounded."""
    first, last = _extremes(dtype, low, high)
    key = random.draw_key(generator)
    values: Array = lazy.module(_DRAWS).uniform(key, shape, dtype, first, max(high, first), last)
    return values


def _draw_normal(generator: GeneratorLike | None, shape: Dims, dtype: DType) -> Array:
    values: Array = lazy.module(_DRAWS).normal(random.draw_key(generator), shape, dtype)
    return values


def _draw_integers(
    generator: GeneratorLike | None, shape: Dims, dtype: DType, low: int, high: int
) -> Array:
    shift = 2**63 if high > 2**63 else 0  # the kernel draws signed numbers
    key = random.draw_key(generator)
    values: Array = lazy.module(_DRAWS).integers(key, shape, low - shift, high - shift)
    if shift:
        values = values.view(dtype)
        values += dtype.type(shift)
    return values if dtype is int64 else convert(values, dtype)


def _randperm(
    xp: None, generator: GeneratorLike | None, shape: Dims, dtype: DType, place: str
) -> Array:
    return convert(random.permutation(shape[0], generator, place), dtype)


def _primitive(name: str, forward: Formula, *bounds: str) -> Primitive:
    settings = ("generator", "shape", "dtype", "place", *bounds)
    return Primitive(
        name,
        lambda shape, dtype, **_: (shape, dtype),
        settings=settings,
        forward=forward,
        takes="raw",
    )


def _on_host(draw: Callable[..., Array]) -> Formula:
    def forward(xp: None, place: str, **settings: object) -> Array:
        values = draw(**settings)
        return values if place == "cpu" else devices.move(values, place)

    return forward


UNIFORM = _primitive("uniform", _on_host(draw_uniform), "low", "high")
RANDN = _primitive("randn", _on_host(_draw_normal))
RANDINT = _primitive("randint", _on_host(_draw_integers), "low", "high")
RANDPERM = _primitive("randperm", _randperm)


def _draw(
    primitive: Primitive, shape: Integers, dtype: DType, place: str, **settings: object
) -> Tensor:
    lengths = integers("shape", shape, at_least=0)
    return apply(primitive, shape=lengths, dtype=dtype, place=devices.resolve(place), **settings)


def _float_type(dtype: DTypeLike | None) -> DType:
    return float32 if dtype is None else as_dtype(dtype, floating=True)


def _integer_type(dtype: DTypeLike | None, low: int, high: int) -> DType:
    """Return ``dtype`` if it holds every integer in ``range(low, high)`` exactly."""
    if dtype is None and low >= -(2**63) and high <= 2**63:
        return int64
    result = int64 if dtype is None else as_dtype(dtype)
    if result in COMPUTE:
        most = 256 if result == bfloat16 else 2 ** (np.finfo(result).nmant + 1)
        least = -most
    else:
        least, most = (0, 1) if result.kind == "b" else (np.iinfo(result).min, np.iinfo(result).max)
    if low < least or high - 1 > most:
        raise ValueError(
            f"dtype {result} cannot hold every integer from {low} to {high - 1}; use int64"
        )
    return result


def uniform(
    shape: Integers,
    dtype: DTypeLike | None = None,
    min: float = -1.0,
    max: float = 1.0,
    seed: int = 0,
    *,
    place: str = "cpu",
    name: str | None = None,
) -> Tensor:
    """Draw random numbers from the uniform distribution on ``[min, max)``.

    Parameters
    ----------
    shape : sequence of int
        The length of each axis.
    dtype : str or dtype, optional
        The data type: float64, float32, float16 or bfloat16. By default, float32.
    min : float, default -1.0
        The lower bound, which can be drawn.
    max : float, default 1.0
        The upper bound, which is never drawn.
    seed : int, default 0
        A seed for this call alone; 0 follows the global seed.
    place : str, default "cpu"
        The device: ``"cpu"``, ``"gpu"`` or ``"gpu:N"``.
    name : str, optional
        A label, which has no effect.

    Raises
    ------
    TypeError
        If ``dtype`` is not a float type.
    ValueError
        If ``max`` is below ``min``, or if the interval overflows ``dtype``.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.uniform([3], "float64", min=10, max=20, seed=1).numpy()
    array([10.41362887, 13.19975621, 13.09617362])
    """
    low = _checks.real("min", min)
    high = _checks.real("max", max, at_least=low)
    generator = _checks.integer("seed", seed) or None
    dtype = _float_type(dtype)
    _extremes(dtype, low, high)
    return _draw(UNIFORM, shape, dtype, place, generator=generator, low=low, high=high)


def rand(
    shape: Integers, dtype: DTypeLike | None = None, *, place: str = "cpu", name: str | None = None
) -> Tensor:
    """Draw random numbers from the uniform distribution on ``[0, 1)``.

    The values follow the global seed, which :func:`~oarlock.seed` sets, and are the same on every
    device.

    Parameters
    ----------
    shape : sequence of int
        The length of each axis.
    dtype : str or dtype, optional
        The data type: float64, float32, float16 or bfloat16. By default, float32.
    place : str, default "cpu"
        The device: ``"cpu"``, ``"gpu"`` or ``"gpu:N"``.
    name : str, optional
        A label, which has no effect.

    Raises
    ------
    TypeError
        If ``dtype`` is not a float type.

    Examples
    --------
    >>> import oarlock as ol
    >>> _ = ol.seed(0)
    >>> ol.rand([3], "float64").numpy()
    array([0.54175363, 0.83830572, 0.29618085])
    """
    return _draw(UNIFORM, shape, _float_type(dtype), place, generator=None, low=0.0, high=1.0)


def randn(
    shape: Integers, dtype: DTypeLike | None = None, *, place: str = "cpu", name: str | None = None
) -> Tensor:
    """Draw random numbers from the standard normal (Gaussian) distribution.

    The values follow the global seed, which :func:`~oarlock.seed` sets, and are the same on every
    device.

    Parameters
    ----------
    shape : sequence of int
        The length of each axis.
    dtype : str or dtype, optional
        The data type: float64, float32, float16 or bfloat16. By default, float32.
    place : str, default "cpu"
        The device: ``"cpu"``, ``"gpu"`` or ``"gpu:N"``.
    name : str, optional
        A label, which has no effect.

    Raises
    ------
    TypeError
        If ``dtype`` is not a float type.

    Examples
    --------
    >>> import oarlock as ol
    >>> _ = ol.seed(0)
    >>> ol.randn([3], "float64").numpy()
    array([-0.53855359,  0.09239542, -1.3743713 ])
    """
    return _draw(RANDN, shape, _float_type(dtype), place, generator=None)


def randint(
    low: int = 0,
    high: int | None = None,
    shape: Integers = (1,),
    dtype: DTypeLike | None = None,
    *,
    place: str = "cpu",
    name: str | None = None,
) -> Tensor:
    """Draw random integers uniformly from ``[low, high)``.

    The values follow the global seed, which :func:`~oarlock.seed` sets, and are the same on every
    device.

    Parameters
    ----------
    low : int, default 0
        The lower bound, which can be drawn. Given alone, it is the upper bound, and the lower is 0.
    high : int, optional
        The upper bound, which is never drawn. By default ``low`` is the upper bound.
    shape : sequence of int, default (1,)
        The length of each axis.
    dtype : str or dtype, optional
        The data type: a float type, an integer type or bool. By default, int64.
    place : str, default "cpu"
        The device: ``"cpu"``, ``"gpu"`` or ``"gpu:N"``.
    name : str, optional
        A label, which has no effect.

    Raises
    ------
    ValueError
        If the range is empty, or if ``dtype`` cannot hold every integer in it exactly.

    Examples
    --------
    >>> import oarlock as ol
    >>> _ = ol.seed(0)
    >>> ol.randint(1, 7, [5]).tolist()
    [4, 6, 2, 1, 3]
    """
    low = _checks.integer("low", low)
    low, high = (0, low) if high is None else (low, _checks.integer("high", high))
    if low >= high:
        raise ValueError(f"the range from {low} up to {high} is empty; high must be above low")
    dtype = _integer_type(dtype, low, high)
    return _draw(RANDINT, shape, dtype, place, generator=None, low=low, high=high)


def randperm(
    n: int,
    dtype: DTypeLike = "int64",
    *,
    generator: GeneratorLike | None = None,
    place: str = "cpu",
    name: str | None = None,
) -> Tensor:
    """Draw a random permutation: the integers from 0 to ``n - 1``, shuffled.

    A seed gives the same order on every device and for any number of threads.

    Parameters
    ----------
    n : int
        How many integers to shuffle.
    dtype : str or dtype, default "int64"
        The data type: a float type, an integer type or bool.
    generator : Generator, numpy.random.Generator or int, optional
        The source of randomness. By default, the global seed.
    place : str, default "cpu"
        The device: ``"cpu"``, ``"gpu"`` or ``"gpu:N"``.
    name : str, optional
        A label, which has no effect.

    Raises
    ------
    ValueError
        If ``n`` is negative, or if ``dtype`` cannot hold every one of the integers exactly.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.randperm(6, generator=7).tolist()
    [4, 0, 1, 2, 5, 3]
    >>> ol.randperm(6, generator=7, place="gpu").tolist()
    [4, 0, 1, 2, 5, 3]
    """
    n = _checks.integer("n", n, at_least=0)
    return _draw(RANDPERM, n, _integer_type(dtype, 0, n), place, generator=generator)
