"""L1 and L2 regularization: pass one to an optimizer as its ``weight_decay``."""

from oarlock import _checks

__all__ = ["L1Decay", "L2Decay"]


class Regularizer:
    """A penalty with one coefficient; the optimizer's kernel does the arithmetic."""

    def __init__(self, coeff: float = 0.0) -> None:
        self._coeff = _checks.real("coeff", coeff, at_least=0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._coeff})"


class L1Decay(Regularizer):
    r"""L1 regularization (lasso): pull each weight towards zero, whatever its size.

    .. math:: g \leftarrow g + \lambda \operatorname{sign}(p)

    Parameters
    ----------
    coeff : float, default 0.0
        The regularization coefficient :math:`\lambda`, at least 0; 0 adds no penalty.

    Raises
    ------
    ValueError
        If ``coeff`` is negative or not finite.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> w = np.array([4.0, -0.5, 0.0])
    >>> decay = ol.regularizer.L1Decay(0.1)
    >>> opt = ol.optimizer.Adam(0.01, epsilon=0.1, parameters=[w], weight_decay=decay)
    >>> opt.apply_gradients([(w, np.zeros(3))])
    >>> w  # large and small weights move equally far
    array([ 3.995, -0.495,  0.   ])
    """


class L2Decay(Regularizer):
    r"""L2 regularization (weight decay): pull each weight towards zero in proportion to its size.

    .. math:: g \leftarrow g + \lambda p

    Parameters
    ----------
    coeff : float, default 0.0
        The regularization coefficient :math:`\lambda`, at least 0; 0 adds no penalty.

    Raises
    ------
    ValueError
        If ``coeff`` is negative or not finite.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> w = np.array([4.0, -0.25, 0.0])
    >>> decay = ol.regularizer.L2Decay(0.1)
    >>> opt = ol.optimizer.Adam(0.01, epsilon=0.1, parameters=[w], weight_decay=decay)
    >>> opt.apply_gradients([(w, np.zeros(3))])
    >>> w  # the larger weight moves further
    array([ 3.992, -0.248,  0.   ])
    """
