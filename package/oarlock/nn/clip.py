"""Gradient clipping, which an optimizer applies inside its step, leaving ``grad`` as it is."""

from oarlock import _checks

__all__ = ["ClipGradByGlobalNorm", "ClipGradByNorm", "ClipGradByValue"]


class Clip:
    """The limits that a clip sets; the optimizer's kernel does the arithmetic."""

    def __repr__(self) -> str:
        limits = (f"{name}={value}" for name, value in vars(self).items())
        return f"{type(self).__name__}({', '.join(limits)})"


class ClipGradByValue(Clip):
    r"""Gradient clipping by value: clamp each element of a gradient to a range.

    .. math:: g \leftarrow \min(\max(g, a), b)

    Pass it as an optimizer's ``grad_clip``.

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
    """

    def __init__(self, max: float, min: float | None = None) -> None:
        if min is None:
            self.max = _checks.real("max", max, above=0)
            self.min = -self.max
        else:
            self.max = _checks.real("max", max)
            self.min = _checks.real("min", min, at_most=self.max)


class ClipGradByNorm(Clip):
    r"""Gradient clipping by norm: scale down each gradient whose own L2 norm is above a limit.

    .. math:: g \leftarrow g \, \frac{c}{\max(\lVert g \rVert, c)}

    If any gradient is not finite, the whole step is skipped, with a warning.

    Pass it as an optimizer's ``grad_clip``.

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


class ClipGradByGlobalNorm(Clip):
    r"""Gradient clipping by global norm: scale all gradients by one factor to limit their L2 norm.

    .. math:: g \leftarrow g \, \frac{c}{\max(\sqrt{\sum_i \lVert g_i \rVert^2}, c)}

    The norm spans all parameter groups and is summed in float64, so it does not overflow. If any
    gradient is not finite, the whole step is skipped, with a warning.

    Pass it as an optimizer's ``grad_clip``.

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
