"""Prodigy, with the interface of the ``prodigyopt`` package."""

import math
from types import MappingProxyType

import numpy as np
import torch

from oarlock import _checks, optimizer
from oarlock._adapters import dtensors
from oarlock._runtime import devices
from oarlock.nn.clip import Clip
from oarlock.optimizer._prodigy import check_one_estimate
from oarlock.torch._front import Front, Params, Scalar, StateDict
from oarlock.torch._groups import BETAS, ParamGroup
from oarlock.torch._state import MOMENTS, Entry

#: The slots per optimizer, which every group shows.
_COMMON = tuple(slot.name for slot in optimizer.Prodigy.slots if slot.per == "optimizer")
#: The slots that the package saves as vectors.
_FLAT = ("s", "p0")


def _estimate_of(group: ParamGroup) -> dict[str, object]:
    """Return a group's values of the slots per optimizer, or else their first ones."""
    first = dict.fromkeys(("d", "d_max", "d_hat"), group["d0"])
    return {key: group.get(key, first.get(key, 0)) for key in _COMMON}


def _flattened(entry: Entry, parameter: torch.Tensor) -> Entry:
    if dtensors.is_distributed(parameter):
        return entry
    dense = [key for key in _FLAT if key in entry and entry[key].is_floating_point()]
    return entry | {key: entry[key].flatten() for key in dense}


def _unflattened(entry: Entry, parameter: torch.Tensor) -> Entry:
    entry = dict(entry)
    for key in _FLAT:
        value = entry.get(key)
        if not isinstance(value, torch.Tensor) or value.shape == parameter.shape:
            continue
        if value.shape == (parameter.numel(),):
            entry[key] = value.reshape(parameter.shape)
        elif value.shape == ():  # it stands for weights that started at zero
            entry[key] = value.expand(parameter.shape).clone()
    return entry


def _check_options(group: ParamGroup) -> None:
    if group["slice_p"] != 1:
        raise ValueError(
            f"slice_p={group['slice_p']} is not supported, since the estimate uses every weight; "
            "to save memory, set moment_bits=8"
        )
    if group["fsdp_in_use"]:
        raise ValueError(
            "fsdp_in_use=True is not supported; shard the model with fully_shard, whose DTensors "
            "are summed across ranks without it"
        )


class Prodigy(Front):
    r"""Prodigy, as ``prodigyopt.Prodigy``: Adam that finds its own step size.

    Its rule is that of :class:`oarlock.optimizer.Prodigy`. Every group shows the estimate as
    ``"d"``, and a step follows a change to that of the first group.

    Parameters
    ----------
    betas : tuple of float, default (0.9, 0.999)
        The exponential decay rates :math:`(\beta_1, \beta_2)` of the first and second moments, each
        in [0, 1).
    eps : float, default 1e-08
        The term :math:`\epsilon` for numerical stability, at least 0, which prevents division by
        zero.
    growth_rate : float, default inf
        The largest factor :math:`\rho`, at least 1, by which the estimate grows in a step after its
        first rise.
    fsdp_in_use : bool, default False
        Must be False. The shards that ``fully_shard`` makes are combined without it.
    slice_p : int, default 1
        Must be 1, since the estimate uses every weight.

    Raises
    ------
    ValueError
        If a hyperparameter is out of range, ``params`` is empty, or groups differ in ``beta3``,
        ``d0``, ``d_coef`` or ``growth_rate``.

    Examples
    --------
    >>> import torch
    >>> import oarlock.torch
    >>> w = torch.zeros(1, requires_grad=True)
    >>> opt = oarlock.torch.Prodigy([w])
    >>> for _ in range(300):
    ...     w.grad = w.detach() - 100
    ...     opt.step()
    >>> round(w.item()), round(opt.param_groups[0]["d"])
    (100, 47)
    """

    _core_type = optimizer.Prodigy
    _renames = MappingProxyType({**BETAS, "eps": ("epsilon",)})
    _state_keys = MappingProxyType(MOMENTS)
    #: The values of `_COMMON` in the core, when they were last shown.
    _shown: tuple[object, ...] = ()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1.0,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        *,
        maximize: bool = False,
        grad_clip: Clip | None = None,
        multi_precision: bool = True,
        master_bits: int = 32,
        moment_bits: int = 32,
        ema_decay: float | None = None,
        offload: bool = False,
    ) -> None:
        super().__init__(locals())

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        param_group.update(_estimate_of(self.param_groups[0]))

    def _check_group(self, group: ParamGroup) -> None:
        super()._check_group(group)
        _check_options(group)
        check_one_estimate(map(self._groups.translation.arguments, (self.param_groups[0], group)))
        if any(hasattr(each, "_fsdp_flattened") for each in group["params"]):
            raise ValueError(
                "Prodigy cannot sum over the shards of FullyShardedDataParallel; shard the model "
                "with fully_shard"
            )

    def _follow_groups(self) -> None:
        super()._follow_groups()
        for group in self.param_groups:
            _check_options(group)
        records = self._core._stepper.records
        check_one_estimate(records[s.indices[0]].group for s in self._groups.seen if s.indices)
        self._take_estimate()

    def _take_estimate(self) -> None:
        """Give the core what the first group has, if that has been changed or loaded."""
        stepper = self._core._stepper
        shown = tuple(self.param_groups[0][key] for key in _COMMON)
        if shown == self._shown and stepper.common.arrays:
            return
        values = {key: _checks.real(key, value) for key, value in zip(_COMMON, shown, strict=True)}
        _checks.real("d", values["d"], above=0)
        stepper.synchronize()
        with stepper.adapter.in_order():
            for key, value in values.items():
                array = stepper.common.arrays.setdefault(key, np.zeros(()))
                with devices.using(devices.place_of(array)):
                    array[...] = value
        self._shown = shown

    def _step_core(self) -> None:
        try:
            super()._step_core()
        finally:
            self._show_estimate()

    def _show_estimate(self) -> None:
        stepper = self._core._stepper
        if not stepper.common.arrays:
            return
        stepper.synchronize()
        with stepper.adapter.in_order():
            values = {key: float(stepper.common.arrays[key]) for key in _COMMON}
        values["k"] = int(values["k"])
        for group in self.param_groups:
            group.update(values)
        self._shown = tuple(values.values())

    def _packed(self) -> StateDict:
        packed = super()._packed()
        owners = self._owners(packed)
        for key in packed["state"].keys() & owners.keys():
            packed["state"][key] = _flattened(packed["state"][key], owners[key])
        return packed

    def _loaded_groups(self, state_dict: StateDict) -> list[ParamGroup]:
        groups = super()._loaded_groups(state_dict)
        for group in groups:
            if "d" not in group:
                raise ValueError(
                    "the saved groups lack the estimate 'd', so Prodigy did not save them"
                )
            group.update(_estimate_of(group))  # the package adds some keys in its first step
        return groups

    def _load(self, state_dict: StateDict) -> None:
        self._loaded_groups(state_dict)  # the groups must fit before their parameters are paired
        owners = self._owners(state_dict)
        state = {
            key: _unflattened(entry, owners[key]) if key in owners else entry
            for key, entry in state_dict["state"].items()
        }
        super()._load(state_dict | {"state": state})
