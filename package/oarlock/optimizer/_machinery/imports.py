"""The state dicts of PyTorch's and Paddle's Adam, AdamW and momentum SGD, turned into ours."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from oarlock import _checks
from oarlock._adapters import framework_of, own_name
from oarlock._dtypes import float64
from oarlock._engine.record import Record
from oarlock._engine.storage import has_slot, names_for
from oarlock._runtime import devices
from oarlock.optimizer._machinery import identity
from oarlock.tensor._convert import as_array

TORCH_SLOTS = {
    "exp_avg": "moment1",
    "exp_avg_sq": "moment2",
    "max_exp_avg_sq": "moment2_max",
    "momentum_buffer": "velocity",
}
#: The keys of torch's groups, and our options that they stand for.
TORCH_OPTIONS: dict[str, tuple[str, ...]] = {
    "betas": ("beta1", "beta2"),
    "momentum": ("momentum",),
    "eps": ("epsilon",),
    "weight_decay": ("weight_decay",),
}
_PADDLE_KEY = re.compile(
    r"(.+?)(?:_fp32_master_\d+)?_(moment1|moment2|moment2_max|velocity|beta[12]_pow_acc)_\d+"
)
_PADDLE_EXTRAS = ("LR_Scheduler", "master_weights", "StructuredToParameterName@@")


def translated(state_dict: Any, cls: type, records: list[Record], *, scheduled: bool) -> Any:
    """Return a framework's state dict in our form, and anything else as it is."""
    if not isinstance(state_dict, Mapping):
        return state_dict
    if "param_groups" in state_dict:
        pairs = torch_pairs(state_dict, records)
        pace = {} if scheduled else {"learning_rate": _torch_rate(pairs)}
        origin = torch_origin(state_dict, pairs, cls)
        origin["settings"] += _torch_settings(pairs)
        return {"state": torch_state(state_dict, pairs), **origin, **pace}
    if "state" not in state_dict and any(_PADDLE_KEY.fullmatch(str(key)) for key in state_dict):
        pace = {key: state_dict[key] for key in state_dict.keys() & {"LR_Scheduler"}}
        state = _paddle_state(state_dict, records)
        kind = "Momentum" if any("velocity" in slots for slots in state.values()) else "Adam"
        return {"state": state, "kind": kind, **pace}
    return state_dict


def torch_pairs(state_dict: Any, records: list[Record]) -> list[tuple[Record, Any, Any]]:
    """Return each record with its key and its group in a dict that has ``param_groups``."""
    saved: dict[Any, tuple[Any, Any]] = {}
    for group in state_dict["param_groups"]:
        for option in ("maximize", "dampening"):
            if group.get(option):
                raise ValueError(f"the saved run has {option}={group[option]}, which Oarlock lacks")
        names = group.get("param_names", group["params"])
        for key, name in zip(group["params"], names, strict=True):
            saved.setdefault(key, (name, group))
    if len(saved) != len(records):
        raise ValueError(
            f"state_dict has {len(saved)} parameters but the optimizer has {len(records)}; give "
            "it the same parameters"
        )
    keys = list(saved)
    by_name = {name: key for key, (name, _) in saved.items()}
    if by_name.keys() == {record.key for record in records}:
        keys = [by_name[record.key] for record in records]
    elif all(r.name == r.key for r in records) and not any(str(n).isdecimal() for n in by_name):
        unknown = sorted(by_name.keys() - {record.key for record in records})
        if not unknown:
            raise ValueError(
                "state_dict gives several parameters the same name; pass the optimizer's "
                "parameters without names to match by position"
            )
        raise ValueError(
            f"state_dict names the parameter {unknown[0]!r}, which the optimizer lacks; name "
            "them in the same way, or pass them without names to match by position"
        )
    return [(record, key, saved[key][1]) for record, key in zip(records, keys, strict=True)]


def _torch_kind(slots: set[str], group: Mapping[str, Any]) -> str | None:
    """Tell torch's optimizers apart, by their options where they save the same slots."""
    if has_slot("exp_avg", None, slots):
        if "amsgrad" in group:
            return "Adam"
        if "decoupled_weight_decay" in group:
            return "torch's NAdam" if "mu_product" in slots else "RAdam"
    if has_slot("momentum_buffer", None, slots):
        return "Momentum" if "dampening" in group else "torch's Muon or RMSprop"
    return None


def torch_origin(
    state_dict: Any, pairs: list[tuple[Record, Any, Any]], cls: type
) -> dict[str, Any]:
    """Check the kind of a dict that has ``param_groups``; return it, and the other settings."""
    slots = {name for state in state_dict["state"].values() for name in state}
    kind = state_dict.get("kind") or _torch_kind(slots, pairs[0][2])
    identity.check_kind(kind, cls)
    keys = {key: record.key for record, key, _ in pairs}
    settings = [
        {**group, "params": [keys.get(key) for key in group["params"]]}
        for group in state_dict.get("settings", ())
    ]
    return {"settings": settings} | ({"kind": kind} if kind else {})


def _torch_settings(pairs: list[tuple[Record, Any, Any]]) -> list[dict[str, Any]]:
    """Return the options of each of torch's groups under our names."""
    found: dict[int, dict[str, Any]] = {}
    for record, _, group in pairs:
        settings = found.get(id(group))
        if settings is None:
            settings = found[id(group)] = {"params": []}
            for key in TORCH_OPTIONS.keys() & group.keys():
                names = TORCH_OPTIONS[key]
                values = group[key] if len(names) > 1 else [group[key]]
                settings.update(zip(names, map(float, values), strict=True))
        settings["params"].append(record.key)
    return list(found.values())


def torch_state(state_dict: Any, pairs: list[tuple[Record, Any, Any]]) -> dict[str, Any]:
    """Return the state of each record."""
    state = {}
    for record, key, group in pairs:
        saved = state_dict["state"].get(key, {})
        own = {slot.name: slot.name for slot in record.slots}
        names = {
            key: name
            for pair in (TORCH_SLOTS | own).items()
            for key, name in zip(*map(names_for, pair), strict=True)
        }
        slots = {names.get(name, name): v for name, v in saved.items() if v is not None}
        if has_slot("exp_avg", None, saved):
            # torch's Adam and AdamW save the same slots, and differ only in this flag.
            decoupled = type(record.group["weight_decay"]) is float
            if group.get("weight_decay") and group.get("decoupled_weight_decay") is (not decoupled):
                wanted = "Adam" if decoupled else "AdamW"
                raise ValueError(f"the saved run decays its weights as {wanted} does; use {wanted}")
        if has_slot("momentum_buffer", None, saved):
            nesterov = group.get("nesterov", False)
            if nesterov != record.arguments.get("use_nesterov", nesterov):
                raise ValueError(f"the saved run has nesterov={nesterov}; set use_nesterov so too")
        for name, value in slots.items():
            if getattr(value, "is_sparse", False):
                slots[name] = value.to_dense()
        state[record.key] = {"step": int(bool(slots))} | slots  # momentum SGD counts no steps
    return state


def _torch_rate(pairs: list[tuple[Record, Any, Any]]) -> float:
    rates = [(_checks.real("lr", g["lr"]), r.arguments["rate_factors"][0]) for r, _, g in pairs]
    base = next((rate / multiplier for rate, multiplier in rates if multiplier), 0.0)
    if not all(math.isclose(rate, base * multiplier, rel_tol=1e-6) for rate, multiplier in rates):
        raise ValueError(
            f"the saved groups have the rates {sorted({rate for rate, _ in rates})}, which the "
            "learning_rate multipliers of this optimizer's groups cannot give; match them, or "
            "load it through oarlock.interop.TorchOptimizer"
        )
    return base


def exponent_of(powers: Iterable[tuple[float, float]]) -> tuple[int, bool]:
    """Return the n of some pairs (beta, beta ** n), and whether they all have the same.

    Such powers are all that Paddle keeps of a count. The largest beta keeps it the longest.
    """
    exact = []
    least = 1.0
    for beta, power in sorted(powers):
        if power > 1e-30 and beta:  # below this, float32 is about to lose it
            exact.append(math.log(power) / math.log(beta))
        elif beta:
            least = max(least, math.log(1e-30) / math.log(beta) + 1)
    agree = not exact or math.isclose(exact[0], exact[-1], rel_tol=0.01, abs_tol=0.1)
    return round(exact[-1] if exact else least), agree


def _paddle_step(record: Record, slots: dict[str, Any]) -> int:
    """Take out the powers beta ** (step + 1), and return the step."""
    powers = []
    for name in ("beta1", "beta2"):
        power = slots.pop(f"{name}_pow_acc", None)
        beta = record.arguments.get(name)
        if power is not None and beta:
            power = devices.move(as_array(name, power, float64), "cpu").flat[0]
            powers.append((float(np.float32(beta)), float(power)))
    exponent, agree = exponent_of(powers)
    if not agree:
        raise ValueError("the saved run has other values of beta1 and beta2; use the same")
    return exponent - 1 if powers else 1


def _as_created(names: list[str]) -> dict[str, list[str]]:
    """Sort Paddle's names, such as ``linear_3.w_0``, by their numbers within each pattern."""
    patterns: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: list(map(int, re.findall(r"\d+", name)))):
        patterns.setdefault(re.sub(r"\d+", "#", name), []).append(name)
    return patterns


def paddle_owners(names: list[str], records: list[Record]) -> dict[Any, Record]:
    """Return the record for each saved name.

    Paddle numbers its names through the process, so a model built later has others. It saves them
    in the order of their first step, which need not be the model's.
    """
    theirs = framework_of(records[0].parameter) == "paddle" if records else False
    owners = {
        own_name(record.parameter)[0] if theirs else record.name: record for record in records
    }
    if owners.keys() >= set(names):
        return owners
    live = [record for record in records if not getattr(record.parameter, "stop_gradient", False)]
    saved = _as_created(names)
    if theirs:
        ours = _as_created([str(own_name(record.parameter)[0]) for record in live])
        if {key: len(each) for key, each in ours.items()} == {k: len(v) for k, v in saved.items()}:
            pairs = (pair for key in saved for pair in zip(saved[key], ours[key], strict=True))
            return {old: owners[new] for old, new in pairs}
    position = {name: index for index, name in enumerate(names)}
    in_order = all(each == sorted(each, key=position.__getitem__) for each in saved.values())
    if len(live) != len(names) or not in_order:
        raise ValueError(
            f"state_dict has {len(names)} parameters, such as {names[0]!r}, which match this "
            f"optimizer's {len(live)} neither by name nor by position; give each the name that "
            "it had in Paddle"
        )
    return dict(zip(names, live, strict=True))


def _paddle_state(state_dict: Any, records: list[Record]) -> dict[str, Any]:
    saved: dict[str, dict[str, Any]] = {}
    for key, value in state_dict.items():
        if match := _PADDLE_KEY.fullmatch(str(key)):
            saved.setdefault(match[1], {})[match[2]] = value
        elif key not in _PADDLE_EXTRAS:
            raise ValueError(
                f"state_dict has the unexpected {key!r}; of Paddle's optimizers, only Adam, AdamW "
                "and Momentum can be continued here; oarlock.paddle continues the others"
            )
    for name, master in state_dict.get("master_weights", {}).items():
        saved.setdefault(name, {})["master"] = master
    owners = paddle_owners(list(saved), records)
    state: dict[str, Any] = {record.key: {"step": 0} for record in records}
    for name, slots in saved.items():
        step = _paddle_step(owners[name], slots)
        state[owners[name].key] = {"step": step, **slots}
    return state
