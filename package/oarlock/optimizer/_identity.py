"""Whose a state dict is: the kind of optimizer that saved it, and the settings that it had."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from oarlock.optimizer._groups import Member
from oarlock.regularizer import L2Decay, Regularizer

#: These say where and how precisely state is kept, which a run may change as it resumes.
_STORAGE = ("multi_precision", "use_lowprecision_moment", "offload", "name")
_DECLARATIONS = {"slots", "coefficients", "rule"}


def kind_of(cls: type) -> str:
    """Return the name of the class whose declarations give this one's state its meaning."""
    owner = next(each for each in cls.__mro__ if _DECLARATIONS & vars(each).keys())
    return str(vars(owner).get("_state_kind", owner.__name__))


def check_kind(saved: Any, cls: type) -> None:
    """Refuse the state of another kind of optimizer; None stands for any."""
    if saved is not None and saved != kind_of(cls):
        raise ValueError(
            f"state_dict was saved by {saved}, whose state means something else to "
            f"{cls.__name__}; build the same optimizer, or start this one without a state"
        )


def _plain(value: Any) -> Any:
    """Return a setting as something that a checkpoint holds, and that compares by value."""
    if isinstance(value, L2Decay):
        return value._coeff
    if isinstance(value, Regularizer | np.dtype):
        return str(value)
    return list(map(_plain, value)) if isinstance(value, tuple | list) else value


def _settings(member: Member) -> dict[str, Any]:
    settings = {
        name: _plain(value)
        for name, value in member.options.items()
        if name not in _STORAGE and not name.startswith("_")
    }
    settings["weight_decay"] = settings["weight_decay"] or 0.0
    if "lamb_weight_decay" in settings and not settings["weight_decay"]:
        del settings["weight_decay"]  # torch's groups show Lamb's own decay under that name
    settings["learning_rate multiplier"] = float(np.prod(settings.pop("rate_factors")))
    low, high, norm, joint = settings["grad_clip"]
    if norm < np.inf:
        settings["grad_clip"] = f"ClipGradBy{'Global' * joint}Norm({norm})"
    else:
        settings["grad_clip"] = f"ClipGradByValue({high}, {low})" if high < np.inf else None
    return settings


def record(members: Iterable[Member]) -> list[dict[str, Any]]:
    """Return each distinct set of settings, with the keys of its parameters under ``params``."""
    groups: list[tuple[dict[str, Any], dict[str, Any]]] = []
    for member in members:
        group = next((group for options, group in groups if options == member.options), None)
        if group is None:
            groups.append((member.options, group := _settings(member) | {"params": []}))
        group["params"].append(member.key)
    return [group for _, group in groups]


def warn_of_changes(saved: Any, members: list[Member]) -> None:
    """Name each setting that a `record` has with another value than it has now."""
    if not isinstance(saved, list | tuple) or not all(isinstance(g, Mapping) for g in saved):
        raise TypeError("state_dict['settings'] must be a list of dicts")
    now = {key: group for group in record(members) for key in group["params"]}
    changes: dict[str, str] = {}
    for group in saved:
        for key in now.keys() & set(group.get("params", ())):
            for name in group.keys() & now[key].keys() - {"params"}:
                if _plain(group[name]) != now[key][name]:
                    changes[name] = f"{name} was {group[name]} and is {now[key][name]}"
    if changes:
        found = "; ".join(changes[name] for name in sorted(changes))
        message = (
            f"the optimizer keeps its own settings, which differ from the saved run's: {found}"
        )
        warnings.warn(message, stacklevel=4)
