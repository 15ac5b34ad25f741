"""PyTorch's Adafactor."""

from types import MappingProxyType

from oarlock import optimizer
from oarlock.nn.clip import Clip
from oarlock.torch._front import Front, Params, Scalar
from oarlock.torch._groups import ParamGroup


class Adafactor(Front):
    r"""PyTorch's Adafactor: keep a matrix's second moment as one row and one column.

    Its rule is that of :class:`oarlock.optimizer.Adafactor`.

    Parameters
    ----------
    beta2_decay : float, default -0.8
        The power :math:`\tau`, at most 0, by which the share of each new gradient in the second
        moment falls.
    eps : tuple of float, default (None, 0.001)
        The lower bounds :math:`(\epsilon_1, \epsilon_2)` on the divisor and on the RMS of the
        weights, each at least 0. If the first is None, it is the machine epsilon of float32, or
        of float64 for a float64 parameter.
    d : float, default 1.0
        The clipping threshold :math:`d`, at least 1: the largest RMS of a step's direction.
    weight_decay : float, default 0.0
        The decoupled weight decay coefficient :math:`\lambda`, at least 0; 0 turns it off.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, or ``params`` is empty.
    RuntimeError
        If a parameter is complex.

    Examples
    --------
    >>> import torch
    >>> import oarlock.torch
    >>> w = torch.full((200, 300), 5.0, requires_grad=True)
    >>> opt = oarlock.torch.Adafactor([w], lr=0.1)
    >>> w.sum().backward()
    >>> opt.step()
    >>> w[0, 0].item()  # the rate is a share of the size of the weights
    4.5
    >>> opt.state[w]["row_var"].shape, opt.state[w]["col_var"].shape
    (torch.Size([200, 1]), torch.Size([1, 300]))
    """

    _core_type = optimizer.Adafactor
    _renames = MappingProxyType({"eps": ("epsilon1", "epsilon2"), "d": ("clip_threshold",)})

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        grad_clip: Clip | None = None,
        multi_precision: bool = True,
        master_bits: int = 32,
        moment_bits: int = 32,
        ema_decay: float | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(locals())

    def _check_group(self, group: ParamGroup) -> None:
        super()._check_group(group)
        for parameter in group["params"]:
            if parameter.is_complex():
                raise RuntimeError(
                    f"Adafactor takes only real parameters, not one of {parameter.dtype}; give it "
                    "to AdamW"
                )
