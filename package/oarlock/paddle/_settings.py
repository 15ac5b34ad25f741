"""From Paddle's options, as they are at each step, to the arguments of the core's records."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import paddle

from oarlock._adapters.paddle import Attributes, ours_for
from oarlock._engine.record import Arguments, Clipping
from oarlock.optimizer._machinery import checks
from oarlock.optimizer._machinery.fronts import (
    ParamGroup,
    checked_arguments,
    current_value,
    members,
)
from oarlock.optimizer._machinery.nests import Pairs
from oarlock.paddle._front import Front
from oarlock.paddle._groups import as_regularizer
from oarlock.paddle._records import Records, gradient_of
from oarlock.regularizer import L1Decay, Regularizer

#: The value of each key for the parameters of one group.
GroupOptions = dict[str, Any]

_PLAIN = frozenset({float, int, bool, type(None)})
#: The methods of Paddle's step that subclasses override. The fused pass calls none of them.
HOOKS = (
    "_append_optimize_op",
    "_create_accumulators",
    "_create_optimization_pass",
    "_create_param_lr",
    "_create_regularization_of_grad",
    "_finish_update",
    "_global_learning_rate",
    "_update_param_group",
    "append_regularization_ops",
)


class _Reading(NamedTuple):
    """All that the records' arguments depend on."""

    is_hooked: bool
    #: The optimizer's regularizer and its coefficient.
    regularization: tuple[object, object]
    options: list[GroupOptions]
    #: The limits that the pass applies for each group.
    clips: list[object]
    attributes: list[Attributes]
    answers: dict[int, tuple[bool, float]]


def _strengths(regularizer: object) -> tuple[float, float]:
    """Return the L1 and L2 coefficients of a regularizer that the kernels can apply."""
    penalty = ours_for(as_regularizer(regularizer))
    if not isinstance(penalty, Regularizer):
        return 0.0, 0.0
    return (penalty._coeff, 0.0) if isinstance(penalty, L1Decay) else (0.0, penalty._coeff)


def _is_custom(regularizer: object) -> bool:
    return not isinstance(ours_for(as_regularizer(regularizer)), Regularizer | None)


def _limits(clip: object) -> Clipping | None:
    """Return the limits of a clip, or None for one that must be called."""
    limits = checks.limits_of(clip)
    if limits is None and not callable(clip):
        raise TypeError(f"grad_clip must be one of Paddle's clips or None, not {clip!r}")
    return limits


class Following(Front):
    """Each step reads Paddle's attributes, groups and ParamAttr settings, which are the truth."""

    #: The keys that hold callbacks, and the argument that is 0 where they turn decay off.
    _callback_keys: ClassVar[tuple[str, ...]] = ()
    _decay_key: ClassVar[str] = "weight_decay"
    #: The methods named by `HOOKS`, as our class has them.
    _stock_hooks: ClassVar[list[object]]

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("oarlock.paddle."):
            cls._stock_hooks = [getattr(cls, name, None) for name in HOOKS]

    def __init__(self, arguments: dict[str, Any]) -> None:
        #: The parameters in no group that a step has been given.
        self._outsiders: list[paddle.Tensor] = []
        super().__init__(arguments)

    def _all_keys(self) -> tuple[str, ...]:
        common = ("multi_precision", "master_bits", "moment_bits", "ema_decay")
        return (*super()._all_keys(), *self._callback_keys, *common)

    def _attach(self) -> None:
        super()._attach()
        self._records = Records(self._core_type, self._offload)
        self._core = self._records.core
        self._reading: _Reading | None = None
        #: Whether the step goes through Paddle's methods, one parameter at a time.
        self._is_unfused = False
        has_decay = self._attribute_names["weight_decay"] != "regularization"
        unread = {"grad_clip"} if has_decay else {"grad_clip", "weight_decay"}
        self._read_keys = self._attribute_names.keys() - unread
        self._argument_names = {key: (key,) for key in self._read_keys & self._core._checks.keys()}

    def _options_in(self, keys: Mapping[str, object]) -> GroupOptions:
        read = self._read_keys
        return {
            key: value if type(value) in _PLAIN else current_value(value)
            for key, value in keys.items()
            if key in read
        }

    def _options_of(self, group: ParamGroup, defaults: GroupOptions) -> GroupOptions:
        """Return a group's options, with the optimizer's for those that it lacks."""
        return defaults | self._options_in(group)

    def _clip_of(self, group: Mapping[str, Any]) -> Any:
        return group.get("grad_clip", self._grad_clip)

    def _check_options(self, group: ParamGroup) -> None:
        options = self._options_of(group, self._options_in(self._defaults))
        _limits(self._clip_of(group))
        for key in self._callback_keys:
            checks.callback(key, options[key])
        self._group_arguments(options)

    def _group_arguments(self, options: GroupOptions) -> Arguments:
        """Return the checked arguments that the parameters of a group have in common."""
        core = self._core
        arguments = core._defaults | checked_arguments(options, self._argument_names, core._checks)
        arguments["_is_low_precision"] = bool(options.get("use_lowprecision_moment"))
        if arguments["_is_low_precision"]:
            chosen = None if arguments["moment_bits"] == 32 else arguments["moment_bits"]
            flag = options["use_lowprecision_moment"]
            arguments["moment_bits"] = checks.paddles_moment_bits(flag, chosen)
        return arguments

    def _ask(self, parameter: paddle.Tensor, options: GroupOptions) -> tuple[bool, float]:
        """Return whether the callbacks let a parameter decay, and their factor on its rate."""
        return True, 1.0

    def _multiplier(self, own_rate: object) -> float:
        """Return the factor on the rate, given that of a parameter's ``optimize_attr``."""
        return checks.non_negative("a parameter's learning_rate", own_rate)

    def _decays_of(self, own: object, options: GroupOptions) -> tuple[object, float]:
        """Return the regularizer that Paddle adds in Python, and the L2 decay of its kernel."""
        return self.regularization if own is None else own, 0.0

    def _arguments(
        self,
        shared: Arguments,
        options: GroupOptions,
        attributes: Attributes,
        answer: tuple[bool, float],
        *,
        is_unfused: bool,
    ) -> Arguments:
        """Return one parameter's arguments. An unfused step leaves some of the work to Paddle."""
        need_clip, own, _, own_rate = attributes
        decays, ratio = answer
        regularizer, kernels_decay = self._decays_of(own, options)
        l1, l2 = (0.0, 0.0) if is_unfused else _strengths(regularizer)
        factor = checks.non_negative("the result of lr_ratio", ratio)
        factor *= 1.0 if is_unfused else self._multiplier(own_rate)
        arguments = shared | {"rate_factors": (factor,), "_penalties": (l1, l2 + kernels_decay)}
        if is_unfused or not need_clip:
            arguments["grad_clip"] = Clipping()
        if not decays:
            arguments[self._decay_key] = 0.0
        return arguments

    def _is_hooked(self) -> bool:
        """Say whether a program has put its own code in Paddle's step."""
        cls = type(self)
        hooks = [getattr(cls, name) for name in HOOKS]
        return hooks != cls._stock_hooks or not vars(self).keys().isdisjoint(HOOKS)

    def _answers(
        self, options: list[GroupOptions], stepping: Callable[[], Pairs]
    ) -> dict[int, Any]:
        """Ask the callbacks about the parameters that take a step, at each step as Paddle does."""
        keys = self._callback_keys
        if not any(each[key] for each in options for key in keys):
            return {}
        index_of = self._core._stepper.index_of
        numbers = self._records.numbers
        answers = dict(self._reading.answers) if self._reading else {}
        for parameter, _ in stepping():
            if (index := index_of(parameter)) is not None:
                answers[index] = self._ask(parameter, options[numbers[index]])
        return answers

    def _held_pairs(self) -> Pairs:
        """Return each parameter that has a gradient, once, with that gradient."""
        parameters = {id(each): each for each in members(self._all_groups())}.values()
        return [(each, grad) for each in parameters if (grad := gradient_of(each)) is not None]

    def _follow(self, stepping: Callable[[], Pairs] = list) -> None:
        groups = self._follow_groups()
        if outsiders := self._outsiders:
            inside = set(map(id, members(groups)))
            outsiders[:] = [each for each in outsiders if id(each) not in inside]
            groups = [*groups, {"params": outsiders}]
        if self._records.follow_members([group["params"] for group in groups]):
            self._reading = None
        self._followed_groups = groups
        defaults = self._options_in(self._defaults)
        options = [self._options_of(group, defaults) for group in groups]
        clips = [self._clip_of(group) for group in groups]
        limits = {id(clip): _limits(clip) for clip in {id(each): each for each in clips}.values()}
        # The pass has one global norm, so it cannot keep those of two clips apart.
        joint = sum(each.joint for each in limits.values() if each)
        self._calls_clips = joint > 1 or None in limits.values()
        is_hooked = self._is_hooked()
        reading = _Reading(
            is_hooked,
            (self.regularization, getattr(self.regularization, "_coeff", None)),
            options,
            [Clipping() if self._calls_clips else limits[id(clip)] for clip in clips],
            self._records.param_attrs.all(),
            self._answers(options, list if is_hooked else stepping),
        )
        if reading != self._reading:
            self._reading = None
            self._assign(reading)
            self._reading = reading

    def _needs_paddles_step(self, attributes: Iterable[Attributes]) -> bool:
        """Say whether there is a regularizer or a rate that only Paddle's methods can apply."""
        regularizers = {id(own): own for _, own, _, _ in attributes}
        has_tensor = any(isinstance(rate, paddle.Tensor) for *_, rate in attributes)
        return has_tensor or any(map(_is_custom, (self.regularization, *regularizers.values())))

    def _assign(self, reading: _Reading) -> None:
        self._is_unfused = reading.is_hooked or self._needs_paddles_step(reading.attributes)
        shared = [
            self._group_arguments(options) | {"grad_clip": limits}
            for options, limits in zip(reading.options, reading.clips, strict=True)
        ]
        made: dict[tuple[object, ...], Arguments] = {}
        wanted = {}
        for index, number in enumerate(self._records.numbers):
            attributes = reading.attributes[index]
            answer = reading.answers.get(index, (True, 1.0))
            need_clip, own, _, own_rate = attributes
            key = number, bool(need_clip), id(own), own_rate, answer
            if key not in made:
                options = reading.options[number]
                made[key] = self._arguments(
                    shared[number], options, attributes, answer, is_unfused=self._is_unfused
                )
            wanted[index] = made[key]
        self._records.assign(wanted)

    def _follow_alone(self, index: int, group: ParamGroup | None) -> None:
        """Have one record follow its options, which a subclass may have set just for it."""
        records = self._records
        parameter = records.all[index].parameter
        group = self._followed_groups[records.numbers[index]] if group is None else group
        defaults = {key: getattr(self, name) for key, name in self._attribute_names.items()}
        options = self._options_of(group, self._options_in(defaults))
        attributes = records.param_attrs.of(index)
        answer = self._ask(parameter, options)
        shared = self._group_arguments(options)
        arguments = self._arguments(shared, options, attributes, answer, is_unfused=True)
        if records.assign({index: arguments}) and not self._is_unfused:
            self._reading = None
