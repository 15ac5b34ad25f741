"""Gradient clipping, which an optimizer applies inside its step, leaving ``grad`` as it is."""

import math
from collections.abc import Iterable
from typing import Any

from oarlock import _checks
from oarlock._dtypes import Array
from oarlock._runtime import devices
from oarlock.nn._pairs import Values

__all__ = ["ClipGradByGlobalNorm", "ClipGradByNorm", "ClipGradByValue"]


def _scaled(values: Values, norm: float, limit: float) -> Array:
    with devices.using(devices.place_of(values.array)):
        return values.array * (limit / norm if limit < norm < math.inf else 1.0)


class Clip:
    """The limits that a clip sets. In a step, the optimizer's kernel does the arithmetic."""

    def __call__(self, params_grads: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        """Return new pairs with clipped copies of the gradients, less any that are None."""
        pairs = [(parameter, grad) for parameter, grad in params_grads if grad is not None]
        chosen = [at for at, pair in enumerate(pairs) if getattr(pair[0], "need_clip", True)]
        gradients = [Values(*pairs[at]) for at in chosen]
        for at, values, array in zip(chosen, gradients, self._clipped(gradients), strict=True):
            pairs[at] = pairs[at][0], values.like(array)
        return pairs

    def _clipped(self, gradients: list[Values]) -> Iterable[Array]:
        raise NotImplementedError

    def __repr__(self) -> str:
        limits = (f"{name}={value}" for name, value in vars(self).items())
        return f"{type(self).__name__}({', '.join(limits)})"


class ClipGradByValue(Clip):
    r"""Gradient clipping by value: clamp each element of a gradient to a range.

    .. math:: g \leftarrow \min(\max(g, a), b)

    Pass it as an optimizer's ``grad_clip``, or call it on a list of ``(parameter, gradient)``
    pairs to get new pairs with clipped gradients.

    Parameters
    ----------
    max : float
        The upper limit :math:`b`.
    min : float, optional
        The lower limit :math:`a`. By default, ``-max``.

    Raises
    ------
    ValueError
        If ``min`` is above ``max``, or if ``max`` is given alone and is not positive.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> w = np.zeros(3)
    >>> opt = ol.optimizer.SGD(1.0, parameters=[w], grad_clip=ol.nn.ClipGradByValue(1.0))
    >>> opt.apply_gradients([(w, np.array([5.0, 0.25, -3.0]))])
    >>> w
    array([-1.  , -0.25,  1.  ])
    >>> ol.nn.ClipGradByValue(1.0)([(w, np.array([5.0, 0.25, -3.0]))])[0][1]
    array([ 1.  ,  0.25, -1.  ])
    """

    def __init__(self, max: float, min: float | None = None) -> None:
        if min is None:
            self.max = _checks.real("max", max, above=0)
            self.min = -self.max
        else:
            self.max = _checks.real("max", max)
            self.min = _checks.real("min", min, at_most=self.max)

    def _clipped(self, gradients: list[Values]) -> Iterable[Array]:
        for values in gradients:
            with devices.using(devices.place_of(values.array)):
                clipped = values.array.clip(self.min, self.max)
            yield clipped


class ClipGradByNorm(Clip):
    r"""Gradient clipping by norm: scale down each gradient whose own L2 norm is above a limit.

    .. math:: g \leftarrow g \, \frac{c}{\max(\lVert g \rVert, c)}

    If any gradient is not finite, the whole step is skipped, with a warning.

    Pass it as an optimizer's ``grad_clip``, or call it on a list of ``(parameter, gradient)``
    pairs to get new pairs with clipped gradients.

    Parameters
    ----------
    clip_norm : float
        The clipping threshold :math:`c`: the largest L2 norm that is left as it is.

    Raises
    ------
    ValueError
        If ``clip_norm`` is not positive and finite.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> a, b = np.zeros(2), np.zeros(1)
    >>> opt = ol.optimizer.SGD(1.0, parameters=[a, b], grad_clip=ol.nn.ClipGradByNorm(1.0))
    >>> opt.apply_gradients([(a, np.array([3.0, 4.0])), (b, np.array([0.5]))])
    >>> a, b
    (array([-0.6, -0.8]), array([-0.5]))
    """

    def __init__(self, clip_norm: float) -> None:
        self.clip_norm = _checks.real("clip_norm", clip_norm, above=0)

    def _clipped(self, gradients: list[Values]) -> Iterable[Array]:
        return (_scaled(values, values.norm(), self.clip_norm) for values in gradients)


class ClipGradByGlobalNorm(Clip):
    r"""Gradient clipping by global norm: scale all gradients by one factor to limit their L2 norm.

    .. math:: g \leftarrow g \, \frac{c}{\max(\sqrt{\sum_i \lVert g_i \rVert^2}, c)}

    The norm spans all parameter groups and is summed in float64, so it does not overflow. If any
    gradient is not finite, the whole step is skipped, with a warning.

    Pass it as an optimizer's ``grad_clip``, or call it on a list of ``(parameter, gradient)``
    pairs to get new pairs with clipped gradients.

    Parameters
    ----------
    clip_norm : float
        The clipping threshold :math:`c`: the largest L2 norm that is left as it is.

    Raises
    ------
    ValueError
        If ``clip_norm`` is not positive and finite.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> w = np.zeros(2, np.float32)
    >>> opt = ol.optimizer.SGD(1.0, parameters=[w], grad_clip=ol.nn.ClipGradByGlobalNorm(1.0))
    >>> opt.apply_gradients([(w, np.float32([3e19, 4e19]))])  # their squares overflow float32
    >>> w
    array([-0.6, -0.8], dtype=float32)
    """

    def __init__(self, clip_norm: float) -> None:
        self.clip_norm = _checks.real("clip_norm", clip_norm, above=0)

    def _clipped(self, gradients: list[Values]) -> Iterable[Array]:
        norm = math.hypot(*(values.norm() for values in gradients))
        return (_scaled(values, norm, self.clip_norm) for values in gradients)
