"""What an optimizer's class may declare beside its rule: slots of state, and stages."""

import dataclasses
from collections.abc import Callable

from oarlock._dtypes import Array


@dataclasses.dataclass(frozen=True)
class Slot:
    """One array of an optimizer's state, by default with a value for each element of a parameter.

    ``initial``, ``active``, ``low_precision`` and ``history`` may each be the name of one of the
    optimizer's settings, whose value is then used.

    Parameters
    ----------
    name : str
        Its key in the state dict, and its name in the rule's ``state``.
    per : str, default 'element'
        What it has one value for. The rule writes a slot per ``"element"``. The :class:`Reduction`
        of the same name writes one per ``"row"``, ``"column"`` or ``"matrix"``. The coefficient of
        the same name writes one per ``"tensor"`` or ``"optimizer"``.
    initial : float or str, default 0.0
        Its value before the first step.
    from_weights : bool, default False
        True starts a slot per element as a copy of the parameter; False starts it at ``initial``.
    constant : bool, default False
        True keeps a slot per element at its first value: the rule reads it and does not return it,
        which saves writing it. Such slots come after the others, and keep full precision. False
        lets the rule change it.
    active : bool or str, default True
        False stores nothing, and the rule always reads zero.
    fallback : str, optional
        The slot to copy when a checkpoint lacks this one.
    low_precision : bool or str, default True
        Whether ``moment_bits`` may store a slot per element in 16 or 8 bits. One that has a history
        or starts at an infinity gets no fewer than 16.
    history : int or str, optional
        Keep this many arrays and use them in turn, one per step. Only the first slot can.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> class Tally(ol.optimizer.Optimizer):
    ...     slots = (ol.optimizer.Slot("total", initial=10.0),)
    ...     @staticmethod
    ...     def rule(param, grad, state, coefficients):
    ...         return param, (state.total + grad,)
    >>> w = np.zeros(2)
    >>> opt = Tally(0.1, {"w": w})
    >>> opt.apply_gradients([(w, [1.0, 2.0])])
    >>> opt.state_of("w")["total"]
    array([11., 12.])
    """

    name: str
    _: dataclasses.KW_ONLY
    per: str = "element"
    initial: float | str = 0.0
    from_weights: bool = False
    constant: bool = False
    active: bool | str = True
    fallback: str | None = None
    low_precision: bool | str = True
    history: int | str | None = None


@dataclasses.dataclass(frozen=True)
class Reduction:
    """A stage of an optimizer's step that combines a number from each element, as a norm does.

    List it in the class's ``stages``, which run in order before the rule. If a result is not
    finite, the parameter and its state are left out of the step, with a warning.

    Parameters
    ----------
    name : str or tuple of str
        The name of the result. One per row, column or matrix is a field of ``state`` from then on,
        and becomes the new value of any slot of that name. One per tensor or optimizer is passed
        to the argument of ``coefficients`` that has the name, and there may be several.
    function : callable
        Returns an element's number, or a tuple with one for each name. It takes the same arguments
        as the rule, and is compiled like it.
    per : str, default 'tensor'
        What gets one result: each ``"row"`` (along the last axis), ``"column"`` (along the axis
        before it), ``"matrix"`` (along both) or ``"tensor"``, or the whole ``"optimizer"``.
    by : str, default 'sum'
        How the numbers are combined, in float64: ``"sum"``, ``"mean"``, ``"norm"`` or ``"max"``.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> def gradient(param, grad, state, coefficients):
    ...     return grad
    >>> class Centered(ol.optimizer.Optimizer):
    ...     stages = (ol.optimizer.Reduction("mean", gradient, per="row", by="mean"),)
    ...     @staticmethod
    ...     def rule(param, grad, state, coefficients):
    ...         return param - coefficients[0] * (grad - state.mean), ()
    >>> w = np.zeros((2, 2))
    >>> Centered(1.0, [w]).apply_gradients([(w, [[1.0, 3.0], [10.0, 20.0]])])
    >>> w
    array([[ 1., -1.],
           [ 5., -5.]])
    """

    name: str | tuple[str, ...]
    function: Callable[..., object]
    _: dataclasses.KW_ONLY
    per: str = "tensor"
    by: str = "sum"


@dataclasses.dataclass(frozen=True)
class Transform:
    """A stage of an optimizer's step that runs Python code on a whole tensor, as Muon does.

    List it in the class's ``stages``, which run in order before the rule. Nothing is written until
    all have succeeded, so an error in ``apply`` leaves the optimizer as it was.

    Parameters
    ----------
    name : str
        The name of the result, which is a field of ``state`` from then on.
    function : callable
        Returns an element's number. It takes the same arguments as the rule, and is compiled like
        it. If a number is not finite, the parameter is left out of the step, with a warning.
    apply : callable
        Takes those numbers, as a NumPy or CuPy array that it may overwrite, and returns an array of
        the same shape. The first axis runs over parameters of one shape that are handled together.
        Its further arguments are settings of the optimizer, of any hashable type. It is given zeros
        for a number that was not finite, and on a GPU for a step that is being skipped.
    dtype : str, optional
        The name of a setting that gives a smaller dtype to hold the result in until the rule runs.
        By default it is float32, or float64 for a float64 parameter.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> def gradient(param, grad, state, coefficients):
    ...     return grad
    >>> def ranks(stack):
    ...     return stack.argsort().argsort()
    >>> class ByRank(ol.optimizer.Optimizer):
    ...     stages = (ol.optimizer.Transform("rank", gradient, ranks),)
    ...     @staticmethod
    ...     def rule(param, grad, state, coefficients):
    ...         return param - coefficients[0] * state.rank, ()
    >>> w = np.zeros(3)
    >>> ByRank(1.0, [w]).apply_gradients([(w, [500.0, 0.1, 7.0])])
    >>> w
    array([-2.,  0., -1.])
    """

    name: str
    function: Callable[..., object]
    apply: Callable[..., Array]
    _: dataclasses.KW_ONLY
    dtype: str | None = None


Stage = Reduction | Transform
#: What a slot or a result may have one value for, beside each element. The first kinds are arrays
#: that a pass broadcasts, and the others are single numbers that `coefficients` handles.
REDUCED_AXES = {"row": (-1,), "column": (-2,), "matrix": (-2, -1)}
BROADCAST = tuple(REDUCED_AXES)
SINGLE = ("tensor", "optimizer")


def names_of(stage: Stage) -> tuple[str, ...]:
    """Return the name of each result of a stage."""
    return (stage.name,) if isinstance(stage.name, str) else tuple(stage.name)


def is_single(stage: Stage) -> bool:
    """Say whether each result of a stage is one number, and not an array."""
    return isinstance(stage, Reduction) and stage.per in SINGLE
