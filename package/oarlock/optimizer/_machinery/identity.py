"""Whose a state dict is: the kind of optimizer that saved it, and the settings that it had."""

import warnings
from collections.abc import Iterable, Mapping

import numpy as np

from oarlock._engine.record import Arguments, Record
from oarlock.regularizer import L2Decay, Regularizer

#: These say where and how precisely state is kept, which a run may change as it resumes.
_STORAGE = ("multi_precision", "master_bits", "moment_bits", "offload", "name")
_DECLARATIONS = {"slots", "stages", "coefficients", "rule", "_state_kind"}


def kind_of(cls: type) -> str:
    """Return the name of the class whose declarations give this one's state its meaning."""
    owner = next(each for each in cls.__mro__ if _DECLARATIONS & vars(each).keys())
    return str(vars(owner).get("_state_kind", owner.__name__))


def check_kind(saved: object, cls: type) -> None:
    """Refuse the state of another kind of optimizer; None stands for any."""
    if saved is not None and saved != kind_of(cls):
        raise ValueError(
            f"state_dict was saved by {saved}, whose state means something else to "
            f"{cls.__name__}; build the same optimizer, or start this one without a state"
        )


def _plain(value: object) -> object:
    """Return a setting as something that a checkpoint holds, and that compares by value."""
    if isinstance(value, L2Decay):
        return value._coeff
    if isinstance(value, Regularizer | np.dtype):
        return str(value)
    return list(map(_plain, value)) if isinstance(value, tuple | list) else value


def _settings(record: Record) -> Arguments:
    settings: Arguments = {
        name: _plain(value)
        for name, value in record.arguments.items()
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


def settings_of(records: Iterable[Record]) -> list[Arguments]:
    """Return each distinct set of settings, with the keys of its parameters under ``params``."""
    groups: list[tuple[Arguments, Arguments]] = []
    last, keys = None, []
    for record in records:
        own = record.arguments
        if own is not last:  # the records of a group mostly share one object
            group = next((group for seen, group in groups if seen == own), None)
            if group is None:
                group = _settings(record) | {"params": []}
                groups.append((own, group))
            last = own
            keys = group["params"]
        keys.append(record.key)
    return [group for _, group in groups]


def warn_of_changes(saved: object, records: list[Record]) -> None:
    """Name each setting that `settings_of` saved with another value than it has now."""
    if not isinstance(saved, list | tuple) or not all(isinstance(g, Mapping) for g in saved):
        raise TypeError("state_dict['settings'] must be a list of dicts")
    now = {key: group for group in settings_of(records) for key in group["params"]}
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
