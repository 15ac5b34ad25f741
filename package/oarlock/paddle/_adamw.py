"""Paddle's AdamW."""

from collections.abc import Callable, Sequence
from types import MappingProxyType

import paddle

from oarlock import optimizer
from oarlock.optimizer._machinery.checks import decoupled
from oarlock.paddle._adam import FORMAT
from oarlock.paddle._front import GradClip, Parameters, Rate, Scalar
from oarlock.paddle._fused import FusedFront
from oarlock.paddle._settings import GroupOptions


class AdamW(FusedFront, paddle.optimizer.AdamW):  # type: ignore[misc]
    r"""Paddle's AdamW: Adam with decoupled weight decay, which shrinks the weights directly.

    Its rule is that of :class:`oarlock.optimizer.AdamW`.

    Parameters
    ----------
    weight_decay : float, default 0.01
        The decoupled weight decay coefficient :math:`\lambda`, at least 0; 0 turns it off. A
        parameter's own regularizer is applied as well.
    lr_ratio : callable, optional
        A function that gives a factor on the learning rate of the parameter that it is passed, at
        each step. By default there is none.
    apply_decay_param_fun : callable, optional
        A function that is passed a parameter's ``name`` at each step, and says whether that
        parameter decays. By default all do.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``parameters`` is missing or empty.
    RuntimeError
        If Paddle is in static mode.

    Examples
    --------
    >>> import paddle
    >>> import oarlock.paddle
    >>> w = paddle.to_tensor([1.0, 1.0], stop_gradient=False)
    >>> opt = oarlock.paddle.AdamW(0.1, parameters=[w], weight_decay=1.0, lr_ratio=lambda p: 0.5)
    >>> (w * paddle.to_tensor([1.0, 0.0])).sum().backward()
    >>> opt.step()
    >>> w.numpy().round(4)
    array([0.9 , 0.95], dtype=float32)
    """

    _core_type = optimizer.AdamW
    _keys = ("beta1", "beta2", "epsilon", "lazy_mode", "amsgrad", "use_lowprecision_moment")
    _callback_keys = ("apply_decay_param_fun", "lr_ratio")
    _renames = MappingProxyType({})
    _format = FORMAT

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: Scalar = 0.9,
        beta2: Scalar = 0.999,
        epsilon: Scalar = 1e-8,
        parameters: Parameters = None,
        weight_decay: Scalar = 0.01,
        use_lowprecision_moment: bool = False,
        lr_ratio: Callable[[paddle.Tensor], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: GradClip = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        *,
        master_bits: int = 32,
        moment_bits: int = 32,
        ema_decay: float | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(locals())

    def _checked_decay(self, decay: object) -> object:
        return decoupled("weight_decay", decay)

    def _inherited_keys(self) -> Sequence[str]:
        return ("weight_decay", "beta1", "beta2", "epsilon", "lazy_mode", "grad_clip")

    def _ask(self, parameter: paddle.Tensor, options: GroupOptions) -> tuple[bool, float]:
        decays, ratio = options["apply_decay_param_fun"], options["lr_ratio"]
        return (
            decays is None or bool(decays(parameter.name)),
            1.0 if ratio is None else float(ratio(parameter)),
        )
