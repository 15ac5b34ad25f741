"""Paddle's parameter groups, and what they write on their parameters."""

import dataclasses
import difflib
import reprlib
from collections.abc import Collection, Iterable, Mapping

import paddle

from oarlock import regularizer
from oarlock.optimizer._machinery.checks import non_negative
from oarlock.optimizer._machinery.fronts import ParamGroup, same_objects

#: The options of other optimizers, Paddle's or PyTorch's. Paddle would ignore them in a group.
_FOREIGN = frozenset(
    {"lr", "betas", "eps", "nesterov", "maximize", "regularizer", "regularization", "offload"}
    | {"beta1", "beta2", "epsilon", "rho", "momentum", "use_nesterov", "centered", "amsgrad"}
    | {"lamb_weight_decay", "lr_ratio", "apply_decay_param_fun", "lazy_mode", "need_clip"}
    | {"batch_num", "etas", "learning_rate_range", "rescale_grad", "momentum_decay", "always_adapt"}
    | {"initial_accumulator_value", "exclude_from_weight_decay_fn", "use_lowprecision_moment"}
    | {"max_iter", "max_eval", "tolerance_grad", "tolerance_change", "history_size"}
    | {"line_search_fn", "multi_precision", "master_bits", "moment_bits", "ema_decay"}
)
_ABSENT = object()


def listed(parameters: object) -> list[paddle.Tensor]:
    """Return a new list of some tensors."""
    if isinstance(parameters, set | frozenset):
        raise TypeError("parameters must be in a fixed order, which a set lacks; pass a list")
    if isinstance(parameters, paddle.Tensor) or not isinstance(parameters, Iterable):
        parameters = [parameters]
    tensors = list(parameters)
    for tensor in tensors:
        if not isinstance(tensor, paddle.Tensor):
            raise TypeError(
                "parameters must be Paddle's tensors, as model.parameters() gives, or groups of "
                f"them, but one is {reprlib.repr(tensor)}"
            )
    return tensors


def as_regularizer(decay: object) -> object:
    """Return a weight decay as one of Paddle's regularizers, or None."""
    if decay is None or isinstance(decay, paddle.regularizer.WeightDecayRegularizer):
        return decay
    if isinstance(decay, regularizer.L1Decay):
        return paddle.regularizer.L1Decay(decay._coeff)
    coefficient = decay._coeff if isinstance(decay, regularizer.L2Decay) else decay
    return paddle.regularizer.L2Decay(non_negative("weight_decay", coefficient))


def check_keys(group: ParamGroup, options: Collection[str]) -> None:
    """Refuse a key that is meant as an option and is none. Any other is the program's own."""
    if "params" not in group:
        raise ValueError(f"a parameter group needs the key 'params', but has {list(group)}")
    known = {"params", "learning_rate", "weight_decay", *options}
    for key in group.keys() - known:
        close = difflib.get_close_matches(str(key), known - {"params"}, n=1, cutoff=0.9)
        if key == "lr":
            raise ValueError(
                "a parameter group has the key 'lr'; use 'learning_rate', which is a multiplier of "
                "the optimizer's rate"
            )
        if key in _FOREIGN or close:
            raise ValueError(
                f"a parameter group has the key {key!r}, which this optimizer cannot obey; its "
                f"options are {sorted(known - {'params'})}"
            )


def multiplier_of(group: ParamGroup) -> object:
    """Return a group's checked ``learning_rate``. To Paddle, a tensor is the rate itself."""
    rate = group.get("learning_rate", 1.0)
    if isinstance(rate, paddle.optimizer.lr.LRScheduler):
        raise TypeError(
            "a group's learning_rate multiplies the optimizer's, so it cannot be a scheduler; give "
            "that group its own optimizer"
        )
    number = non_negative("a group's learning_rate", rate)
    return rate if isinstance(rate, paddle.Tensor) else number


@dataclasses.dataclass
class _Seen:
    """A group as it was when its parameters' attributes last agreed with it."""

    group: ParamGroup
    #: The values that it has only because the optimizer had them.
    inherited: dict[str, object]
    keys: list[str] = dataclasses.field(default_factory=list)
    params: list[paddle.Tensor] = dataclasses.field(default_factory=list)
    rate: object = _ABSENT
    decay: object = _ABSENT


class Groups:
    """Paddle writes a group's rate and decay on its parameters once. This keeps doing so."""

    def __init__(self, options: Collection[str], *, writes_decay: bool) -> None:
        self._options = frozenset(options)
        self._writes_decay = writes_decay
        self._seen: list[_Seen] = []

    def check(self, group: ParamGroup) -> None:
        """Refuse a group whose keys, rate or decay cannot be obeyed."""
        check_keys(group, self._options)
        multiplier_of(group)
        if self._writes_decay:
            as_regularizer(group.get("weight_decay"))

    def add(self, group: ParamGroup, defaults: Mapping[str, object]) -> None:
        """Give a new group the defaults that it lacks, and overwrite its parameters' attributes."""
        inherited = {key: value for key, value in defaults.items() if key not in group}
        group.update(inherited)
        seen = _Seen(group, inherited)
        self._write(seen)
        self._seen.append(seen)

    def adopt(self, group: ParamGroup) -> None:
        """Take a plain list that has become a group, whose parameters keep their attributes."""
        self._seen.append(_Seen(group, {}, list(group), list(group["params"])))

    def follow(self, groups: list[ParamGroup], defaults: Mapping[str, object]) -> None:
        """Carry edits of the optimizer to its groups, and those of a group to its parameters."""
        if not same_objects(groups, [seen.group for seen in self._seen]):
            known = {id(seen.group): seen for seen in self._seen}
            self._seen = [known.get(id(group)) or _Seen(group, {}) for group in groups]
        for seen in self._seen:
            group = seen.group
            for key, value in seen.inherited.items():
                if defaults[key] is not value and group.get(key, _ABSENT) is value:
                    group[key] = seen.inherited[key] = defaults[key]
            if not (
                list(group) == seen.keys
                and group.get("learning_rate", _ABSENT) is seen.rate
                and (group.get("weight_decay", _ABSENT) is seen.decay or not self._writes_decay)
                and same_objects(group["params"], seen.params)
            ):
                self.check(group)
                self._write(seen)

    def _write(self, seen: _Seen) -> None:
        """Write what has changed on all the parameters, and everything on the new ones."""
        group = seen.group
        if not isinstance(group["params"], list):
            group["params"] = listed(group["params"])
        params = listed(group["params"])
        old = set(map(id, seen.params))
        new = [parameter for parameter in params if id(parameter) not in old]
        rate, decay = group.get("learning_rate", _ABSENT), group.get("weight_decay", _ABSENT)
        multiplier = multiplier_of(group)
        for parameter in new if rate is seen.rate else params:
            if getattr(parameter, "optimize_attr", None) is None:
                parameter.optimize_attr = {}
            parameter.optimize_attr["learning_rate"] = multiplier
        if self._writes_decay:
            penalty = as_regularizer(group.get("weight_decay"))
            for parameter in new if decay is seen.decay else params:
                parameter.regularizer = penalty
        seen.keys = list(group)
        seen.params = params
        seen.rate = rate
        seen.decay = decay
