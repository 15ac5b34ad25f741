"""Trainable tensors, and the settings that a layer gives to the ones it makes."""

from typing import Protocol

import numpy as np

from oarlock import _checks
from oarlock._dtypes import COMPUTE, FLOAT_NAMES, Array, DType
from oarlock._runtime import devices
from oarlock.ir import Dims
from oarlock.regularizer import Regularizer
from oarlock.tensor._convert import as_array
from oarlock.tensor._tensor import Settings, Tensor
from oarlock.tensor._types import TensorLike


class Initializer(Protocol):
    """What makes a parameter's first values, such as ``nn.initializer.Assign``."""

    def _values(self, shape: Dims, dtype: DType) -> Array: ...


def _settings(need_clip: object, regularizer: object, learning_rate: object) -> Settings:
    if regularizer is not None and not isinstance(regularizer, Regularizer):
        raise TypeError(f"regularizer must be an L1Decay, an L2Decay or None, not {regularizer!r}")
    rate = _checks.real("learning_rate", learning_rate, at_least=0)
    return Settings(_checks.flag("need_clip", need_clip), regularizer, rate)


def _name(name: object) -> str | None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a str or None, not {name!r}")
    return name


class Parameter(Tensor):
    """A trainable tensor (a model's weight), which shares the memory of the given array.

    Parameters
    ----------
    data : array_like
        A writable array of float64, float32, float16 or bfloat16, in any layout, from NumPy, CuPy
        or DLPack. A list of Python numbers becomes float32.
    name : str, optional
        The name by which checkpoints and callbacks know the parameter.
    learning_rate : float, default 1.0
        The learning rate multiplier: the optimizer's rate is scaled by it for this parameter.
    regularizer : L1Decay or L2Decay, optional
        A regularizer that replaces the optimizer's ``weight_decay`` for this parameter. By default
        the optimizer's applies.
    trainable : bool, default True
        True computes a gradient for the parameter; False freezes it.
    need_clip : bool, default True
        True lets the optimizer's gradient clipping apply to the parameter; False exempts it.
    place : str, optional
        The device: ``"cpu"``, ``"gpu"`` or ``"gpu:N"``. By default, where the data already is.

    Raises
    ------
    TypeError
        If ``data`` is an array that does not have a float dtype.
    ValueError
        If ``data`` is read-only, or if ``learning_rate`` is negative.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> array = np.array([1.0, 2.0])
    >>> w = ol.Parameter(array, name="w")
    >>> w.set_value([5.0, 6.0])
    >>> array
    array([5., 6.])
    >>> w.trainable, w.need_clip, w.regularizer, w.learning_rate
    (True, True, None, 1.0)
    """

    #: A layer that stores its weight as (inputs, outputs) says so here, for Muon.
    __slots__ = ("_outputs_last",)
    _outputs_last: bool

    def __init__(
        self,
        data: TensorLike,
        name: str | None = None,
        *,
        learning_rate: float = 1.0,
        regularizer: Regularizer | None = None,
        trainable: bool = True,
        need_clip: bool = True,
        place: str | None = None,
    ) -> None:
        shared = devices.is_array(data) and not isinstance(data, Tensor)
        array = devices.adopt(data) if shared else as_array("data", data)
        if isinstance(data, list | tuple | int) and array.dtype.kind == "i":
            array = array.astype(np.float32)
        if array.dtype not in COMPUTE:
            raise TypeError(
                f"data must be {FLOAT_NAMES}, not {array.dtype}; convert it with astype"
            )
        if place is not None:
            array = devices.move(array, place)
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            raise ValueError(
                "data is read-only, so it cannot be trained in place; pass a copy, np.array(data)"
            )
        self._become_leaf(array, "parameter")
        self.name = _name(name)
        self._settings = _settings(need_clip, regularizer, learning_rate)
        self.trainable = trainable

    def __reduce__(self) -> tuple[object, ...]:
        slots = {"_outputs_last": getattr(self, "_outputs_last", False)}
        return *super().__reduce__(), (None, slots)

    @property
    def trainable(self) -> bool:
        """Whether the parameter is trained or frozen: the opposite of ``stop_gradient``."""
        return not self.stop_gradient

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self.stop_gradient = not _checks.flag("trainable", trainable)

    @property
    def need_clip(self) -> bool:
        """True lets the optimizer's gradient clipping apply to the parameter; False exempts it."""
        return self._settings.need_clip

    @need_clip.setter
    def need_clip(self, need_clip: bool) -> None:
        self._settings = _settings(need_clip, self.regularizer, self.learning_rate)

    @property
    def regularizer(self) -> Regularizer | None:
        """The regularizer that replaces the optimizer's ``weight_decay`` here, or None."""
        return self._settings.regularizer

    @regularizer.setter
    def regularizer(self, regularizer: Regularizer | None) -> None:
        self._settings = _settings(self.need_clip, regularizer, self.learning_rate)

    @property
    def learning_rate(self) -> float:
        """The learning rate multiplier: the optimizer's rate is scaled by it for this parameter."""
        return self._settings.learning_rate

    @learning_rate.setter
    def learning_rate(self, learning_rate: float) -> None:
        self._settings = _settings(self.need_clip, self.regularizer, learning_rate)


class ParamAttr:
    """Parameter attributes: the name, initializer and training settings of a layer's parameter.

    Pass it as a layer's ``weight_attr`` or ``bias_attr``.

    Parameters
    ----------
    name : str, optional
        The name by which checkpoints and callbacks know the parameter.
    initializer : Assign, optional
        The initializer. By default a weight is Xavier uniform and a bias is zero.
    learning_rate : float, default 1.0
        The learning rate multiplier: the optimizer's rate is scaled by it for this parameter.
    regularizer : L1Decay or L2Decay, optional
        A regularizer that replaces the optimizer's ``weight_decay`` for this parameter. By default
        the optimizer's applies.
    trainable : bool, default True
        True computes a gradient for the parameter; False freezes it.
    need_clip : bool, default True
        True lets the optimizer's gradient clipping apply to the parameter; False exempts it.

    Examples
    --------
    >>> import oarlock as ol
    >>> attr = ol.ParamAttr(initializer=ol.nn.initializer.Assign([1.0, 2.0]), learning_rate=0.5)
    >>> bias = ol.nn.Linear(3, 2, bias_attr=attr).bias
    >>> bias.tolist(), bias.learning_rate
    ([1.0, 2.0], 0.5)
    """

    def __init__(
        self,
        name: str | None = None,
        initializer: Initializer | None = None,
        learning_rate: float = 1.0,
        regularizer: Regularizer | None = None,
        trainable: bool = True,
        *,
        need_clip: bool = True,
    ) -> None:
        self.name = _name(name)
        self.initializer = initializer
        settings = _settings(need_clip, regularizer, learning_rate)
        self.need_clip, self.regularizer, self.learning_rate = settings
        self.trainable = _checks.flag("trainable", trainable)
