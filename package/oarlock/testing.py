"""Check outputs and gradients against references that are computed in float64."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from oarlock import _checks
from oarlock._dtypes import COMPUTE, Array, DType, bfloat16, float16, float32, float64
from oarlock._runtime import devices
from oarlock.autograd import no_grad
from oarlock.autograd._walk import trace, walk
from oarlock.tensor import SparseRows, Tensor
from oarlock.tensor._convert import as_array, convert
from oarlock.tensor._types import TensorLike

__all__ = ["check_grad", "check_output"]

#: The position or the name of an input.
_Key: TypeAlias = int | str
_Arguments: TypeAlias = Sequence[object] | Mapping[str, object]
_Function: TypeAlias = Callable[..., object]

# A few roundings in the 16-bit types, and a long sum in float32. All are well below 5%.
_OUTPUT_ERROR = {float64: 1e-12, float32: 1e-5, float16: 2**-9, bfloat16: 2**-6}
_GRADIENT_ERROR = _OUTPUT_ERROR | {float64: 1e-6, float32: 1e-4}
_STEP = 1e-6  # of the input's typical size
_MOST_PROBES = 2048


def _host(name: str, data: object) -> Array:
    """Return a float64 copy on the CPU."""
    return np.array(devices.move(as_array(name, data, float64), "cpu"), float64)


def _typical(values: Array) -> float:
    finite = np.abs(values[np.isfinite(values)])
    return float(finite.mean()) if finite.size else 0.0


class _Inputs:
    """The arguments of the function under test, by position or by name."""

    def __init__(self, inputs: _Arguments, place: str) -> None:
        if not isinstance(inputs, Mapping | list | tuple):
            raise TypeError("inputs must be a list or a dict of arrays; put a single one in a list")
        self.named = isinstance(inputs, Mapping)
        self.place = devices.resolve(place)
        items = inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs)
        self.arrays: dict[_Key, Array] = {
            key: devices.move(as_array(f"inputs[{key!r}]", data), "cpu") for key, data in items
        }
        self.floats = [key for key, array in self.arrays.items() if array.dtype in COMPUTE]

    def tensors(self, unstopped: Collection[_Key] = ()) -> dict[_Key, Tensor]:
        items = self.arrays.items()
        return {key: Tensor(array, None, self.place, key not in unstopped) for key, array in items}

    def exact(self) -> dict[_Key, Array]:
        """Return host copies, with the floats in float64."""
        items = self.arrays.items()
        return {key: np.array(a, float64 if key in self.floats else None) for key, a in items}

    def call(self, function: _Function, values: Mapping[Any, object], *first: object) -> object:
        return function(*first, **values) if self.named else function(*first, *values.values())


def _limit(given: float | None, defaults: Mapping[DType, float], *dtypes: DType) -> float:
    if given is None:
        return max(defaults.get(dtype, 0.0) for dtype in dtypes)
    return _checks.real("max_relative_error", given, at_least=0)


@np.errstate(all="ignore")
def _compare(
    what: str, actual: Array, expected: Array, limit: float, noise: float, where: Callable[..., str]
) -> float:
    """Return the largest relative error, or raise if it is above ``limit``."""
    scale = np.maximum(np.abs(expected), _typical(expected))
    excess = np.maximum(np.abs(actual - expected) - noise, 0)
    same = (actual == expected) | (excess == 0) | (np.isnan(actual) & np.isnan(expected))
    errors = np.where(same, 0, np.nan_to_num(excess / scale, nan=np.inf, posinf=np.inf)).ravel()
    if errors.max(initial=0) > limit:
        worst = int(errors.argmax())
        raise AssertionError(
            f"{what} is {actual.flat[worst]:.4g}{where(worst)}, not {expected.flat[worst]:.4g}: "
            f"a relative error of {errors[worst]:.2g}, above {limit:.2g}"
        )
    return float(errors.max(initial=0))


def _at(shape: tuple[int, ...], position: int) -> str:
    return f" at {[int(i) for i in np.unravel_index(position, shape)]}" if shape else ""


def _check_shape(what: str, actual: Array, expected: Array) -> None:
    if actual.shape != expected.shape:
        raise AssertionError(f"{what} has shape {list(actual.shape)}, not {list(expected.shape)}")


def check_output(
    function: _Function,
    inputs: _Arguments,
    expected: TensorLike | _Function,
    *,
    max_relative_error: float | None = None,
    place: str = "cpu",
) -> float:
    """Check an operator's output against a reference, within a relative tolerance.

    Each error is relative to the larger of its element's size and the mean size of the elements.

    Parameters
    ----------
    function : callable
        Takes the inputs as Tensors, and returns one Tensor.
    inputs : list or dict of array_like
        The arguments, by position or by name, each in the type to be checked.
    expected : array_like or callable
        The right result, or a function that computes it from the inputs as float64 NumPy arrays.
    max_relative_error : float, optional
        The relative tolerance. By default it follows the output's dtype: 1e-12 for float64, 1e-5
        for float32, ``2**-9`` for float16, ``2**-6`` for bfloat16, and 0 for integers.
    place : str, default "cpu"
        The device: ``"cpu"``, ``"gpu"`` or ``"gpu:N"``.

    Returns
    -------
    float
        The largest relative error.

    Raises
    ------
    AssertionError
        If the shapes differ or an error is above the tolerance.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> x = np.array([1.0, 2.0], ol.bfloat16)
    >>> print(f"{ol.testing.check_output(ol.exp, [x], np.exp):.4f}")
    0.0019
    >>> ol.testing.check_output(ol.exp, [x], [2.718, 7.0])
    Traceback (most recent call last):
    AssertionError: the output is 7.375 at [1], not 7: a relative error of 0.054, above 0.016
    """
    given = _Inputs(inputs, place)
    output = as_array("the output", given.call(function, given.tensors()))
    wanted = given.call(expected, given.exact()) if callable(expected) else expected
    right = _host("expected", wanted)
    actual = _host("the output", output)
    _check_shape("the output", actual, right)
    limit = _limit(max_relative_error, _OUTPUT_ERROR, output.dtype)
    noise = _underflow(output.dtype)
    error = _compare("the output", actual, right, limit, noise, lambda i: _at(right.shape, i))
    if limit == 0 and output.dtype.kind in "iu":
        _check_equal(devices.move(output, "cpu"), as_array("expected", wanted, float64))
    return error


def _check_equal(actual: Array, expected: Array) -> None:
    """Compare integers as they are, since float64 rounds neighbours above 2**53 together."""
    expected = devices.move(expected, "cpu")
    wrong = np.flatnonzero(actual != expected)
    if wrong.size:
        first = int(wrong[0])
        raise AssertionError(
            f"the output is {actual.flat[first]}{_at(actual.shape, first)}, "
            f"not {expected.flat[first]}"
        )


def _underflow(dtype: DType) -> float:
    """Return the error of rounding near zero, which only float16 is narrow enough to show."""
    return 2.0**-25 if dtype == float16 else 0.0


def _weights(output: Array, place: str) -> Array:
    """Return a fixed, uneven gradient for the output, so that no error can cancel by symmetry."""
    if output.dtype not in COMPUTE:
        raise TypeError(f"function must return floats to have a gradient, not {output.dtype}")
    draws = np.random.default_rng(0).uniform(0.5, 1.5, output.shape) if output.ndim else 1.0
    weights: Array = devices.move(convert(np.asarray(draws), output.dtype), place)
    return weights


def _differentiate(
    given: _Inputs, function: _Function, gradient: _Function | None, keys: list[_Key]
) -> tuple[Array, dict[_Key, object]]:
    """Return the weights of the output, and the gradient under test for each input."""
    tensors = given.tensors(keys)
    if gradient is not None:
        arrays = {key: tensor._data for key, tensor in tensors.items()}
        weights = _weights(as_array("the output", given.call(function, arrays)), given.place)
        found = given.call(gradient, arrays, devices.copy(weights))
        if not isinstance(found, Mapping):
            found = found if isinstance(found, list | tuple) else [found]
            if len(found) != len(arrays):
                raise ValueError(f"gradient must return {len(arrays)} gradients, not {len(found)}")
            found = dict(zip(arrays, found, strict=True))
        return weights, dict(found)
    output = given.call(function, tensors)
    if not isinstance(output, Tensor):
        raise TypeError("function must return a Tensor; for a function of arrays, pass gradient=")
    weights = _weights(output._data, output.place)
    with np.errstate(all="ignore"):  # not backward(), which would change other tensors' grad
        leaves = [] if output.stop_gradient else walk(trace(output, ()), devices.copy(weights))
    by_id = {id(leaf): value for leaf, value in leaves}
    return weights, {key: by_id.get(id(tensor)) for key, tensor in tensors.items()}


def check_grad(
    function: _Function,
    inputs: _Arguments,
    *,
    gradient: _Function | None = None,
    numeric_grad_delta: float | None = None,
    max_relative_error: float | None = None,
    no_grad_set: Iterable[int | str] | None = None,
    place: str = "cpu",
) -> float:
    """Gradient check: compare gradients with numerical ones, from central finite differences.

    The differences call the function on the CPU with float64 inputs, whatever the type and place
    being checked. Each error is relative to the larger of its element's size and the mean size
    of the elements.

    Parameters
    ----------
    function : callable
        Takes the inputs as Tensors, and returns one Tensor.
    inputs : list or dict of array_like
        The arguments, by position or by name, each in the type to be checked.
    gradient : callable, optional
        Your own gradient, to check in place of autograd's. It takes the output's gradient and the
        inputs, and returns one gradient for each input. Both functions then get arrays.
    numeric_grad_delta : float, optional
        The finite difference step. By default, a millionth of the input's mean absolute value.
    max_relative_error : float, optional
        The relative tolerance. By default it follows the less precise of the input's and the
        output's dtypes: 1e-6 for float64, 1e-4 for float32, ``2**-9`` for float16 and ``2**-6`` for
        bfloat16.
    no_grad_set : iterable of int or str, optional
        The positions or names of inputs to leave unchecked. By default every float input is
        checked.
    place : str, default "cpu"
        The device: ``"cpu"``, ``"gpu"`` or ``"gpu:N"``.

    Returns
    -------
    float
        The largest relative error.

    Raises
    ------
    AssertionError
        If the shapes differ or an error is above the tolerance.
    TypeError
        If ``function`` does not return float64 for float64 inputs.
    ValueError
        If there is no float input to check, or if the output is not finite.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> x, y = np.array([[1.0, 2.0]], ol.bfloat16), np.array([[3.0], [4.0]], ol.bfloat16)
    >>> ol.testing.check_grad(ol.matmul_with_flatten, [x, y]) < 0.004
    True
    >>> ol.testing.check_grad(np.square, [np.array(3.0)], gradient=lambda g, x: 2.1 * x * g)
    Traceback (most recent call last):
    AssertionError: the gradient of input 0 is 6.3, not 6: a relative error of 0.05, above 1e-06
    """
    given = _Inputs(inputs, place)
    stopped = {no_grad_set} if isinstance(no_grad_set, str | int) else set(no_grad_set or ())
    if unknown := stopped - given.arrays.keys():
        raise ValueError(f"no_grad_set holds {unknown}, but the inputs are {list(given.arrays)}")
    keys = [key for key in given.floats if key not in stopped]
    if not keys:
        raise ValueError("there is no gradient to check: each input is stopped or is not a float")
    if numeric_grad_delta is not None:
        numeric_grad_delta = _checks.real("numeric_grad_delta", numeric_grad_delta, above=0)
    weights, gradients = _differentiate(given, function, gradient, keys)
    output_type = weights.dtype
    weights = _host("weights", weights)
    exact = given.exact()

    @no_grad()
    def evaluate(changed: Mapping[_Key, Array]) -> Array:
        copy: Callable[[Array], object] = Tensor if gradient is None else np.array
        values = {key: copy(array) for key, array in {**exact, **changed}.items()}
        output = as_array("the output", given.call(function, values), float64)
        if output.dtype != float64:
            raise TypeError(f"function must return float64 for float64 inputs, not {output.dtype}")
        return _host("the output", output)

    size = float(np.linalg.norm(weights * evaluate({})))
    if not np.isfinite(size):
        raise ValueError("the output is not finite at these inputs, so it has no gradient")
    largest = 0.0
    for key in keys:
        what = f"the gradient of input {key!r}"
        x = exact[key]
        dtype = given.arrays[key].dtype
        found = gradients.get(key)
        found = found.to_dense(len(x)) if isinstance(found, SparseRows) else found
        actual = np.zeros_like(x) if found is None else _host(what, found)
        _check_shape(what, actual, x)
        scale = _typical(x) or 1.0
        step = numeric_grad_delta or _STEP * scale
        actual, numeric = _slopes(lambda x, key=key: evaluate({key: x}), weights, x, step, actual)
        # What rounding alone leaves of a gradient that is zero, in the reference and in ours.
        eps = float(np.finfo(COMPUTE[dtype]).eps)
        noise = 2 * size * (2**-52 / step + eps / scale) + _underflow(dtype)
        limit = _limit(max_relative_error, _GRADIENT_ERROR, dtype, output_type)
        where = functools.partial(_at, x.shape) if x.size <= _MOST_PROBES else _in_group
        largest = max(largest, _compare(what, actual, numeric, limit, noise, where))
    return largest


def _in_group(probe: int) -> str:
    return f" over the flat elements [{probe}::{_MOST_PROBES}]"


def _slopes(
    evaluate: Callable[..., Array], weights: Array, x: Array, step: float, gradient: Array
) -> tuple[Array, Array]:
    """Return the slopes by ``gradient`` and by differences; a large ``x`` moves in groups."""
    probes = min(x.size, _MOST_PROBES)
    signs = np.ones(x.size)
    signs[probes:] = np.random.default_rng(0).choice([-1.0, 1.0], x.size - probes)
    claimed, measured = np.empty(probes), np.empty(probes)
    for probe in range(probes):
        group, move = slice(probe, None, probes), np.zeros(x.shape)
        move.flat[group] = step * signs[group]
        change = weights * (evaluate(x + move) - evaluate(x - move))
        claimed[probe] = gradient.flat[group] @ signs[group]
        measured[probe] = change.sum() / (2 * step)
    if not np.isfinite(measured).all():
        raise ValueError("the output is not finite near these inputs; lower numeric_grad_delta")
    return claimed, measured
