"""Making a parameter from a shape and a ParamAttr."""

import math
from typing import Literal, TypeAlias

import numpy as np

from oarlock import _checks
from oarlock._runtime import devices
from oarlock.ir import DTypeLike
from oarlock.nn.initializer import Assign
from oarlock.ops._operands import integers
from oarlock.ops._random import draw_uniform
from oarlock.tensor import ParamAttr, Parameter
from oarlock.tensor._convert import as_dtype, own_copy
from oarlock.tensor._types import Integers

#: A ParamAttr, or only its initializer or its name; True stands for the default one.
AttrLike: TypeAlias = ParamAttr | Assign | str | Literal[True]


def _as_attr(attr: object) -> ParamAttr:
    if attr is None or attr is True:
        return ParamAttr()
    if isinstance(attr, str):
        return ParamAttr(name=attr)
    if isinstance(attr, Assign):
        return ParamAttr(initializer=attr)
    if not isinstance(attr, ParamAttr):
        raise TypeError(f"expected a ParamAttr, a name or an initializer, not {attr!r}")
    return attr


def create_parameter(
    shape: Integers,
    dtype: DTypeLike = "float32",
    name: str | None = None,
    attr: AttrLike | None = None,
    is_bias: bool = False,
    default_initializer: Assign | None = None,
    *,
    place: str = "cpu",
) -> Parameter:
    r"""Create a trainable parameter of a given shape.

    Unless an initializer is given, a bias starts at zero, and a weight with :math:`m` inputs and
    :math:`n` outputs gets Xavier (Glorot) uniform initialization, between
    :math:`\pm\sqrt{6 / (m + n)}`.

    Parameters
    ----------
    shape : sequence of int
        The length of each axis.
    dtype : str or dtype, default "float32"
        The data type: float64, float32, float16 or bfloat16.
    name : str, optional
        The name by which checkpoints and callbacks know the parameter.
    attr : ParamAttr, optional
        The parameter's name, initializer and training settings. A str stands for the name, and an
        ``Assign`` for the initializer.
    is_bias : bool, default False
        Without an initializer, True starts from zeros and False from Xavier uniform values.
    default_initializer : Assign, optional
        The initializer, unless ``attr`` gives one.
    place : str, default "cpu"
        The device: ``"cpu"``, ``"gpu"`` or ``"gpu:N"``.

    Raises
    ------
    TypeError
        If ``dtype`` is not a float type.
    ValueError
        If the initializer's values do not fit ``shape``.

    Examples
    --------
    >>> import oarlock as ol
    >>> ol.create_parameter([2], "float64", is_bias=True)
    Parameter([0., 0.], dtype=float64, place=cpu, stop_gradient=False)
    """
    shape = integers("shape", shape, at_least=0)
    dtype = as_dtype(dtype, floating=True)
    attr = _as_attr(attr)
    place = devices.resolve(place)
    initializer = default_initializer if attr.initializer is None else attr.initializer
    if isinstance(initializer, Assign):
        values = initializer._values(shape, dtype)
    elif initializer is not None:
        raise TypeError(f"an initializer must be an Assign, not {initializer!r}")
    elif _checks.flag("is_bias", is_bias):
        values = np.zeros(shape, dtype)
    else:
        inputs, outputs = (*shape, *shape, 1, 1)[:2]
        bound = math.sqrt(6 / max((inputs + outputs) * math.prod(shape[2:]), 1))
        values = draw_uniform(None, shape, dtype, -bound, bound)
    return Parameter(
        own_copy(values, dtype),
        name if attr.name is None else attr.name,
        learning_rate=attr.learning_rate,
        regularizer=attr.regularizer,
        trainable=attr.trainable,
        need_clip=attr.need_clip,
        place=place,
    )
