"""What every class here adds to its namesake in ``paddle.optimizer``."""

import collections
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NoReturn, ParamSpec, TypeAlias, TypeVar

import paddle

from oarlock import _checks
from oarlock._adapters.frameworks import main_grad
from oarlock.nn.clip import Clip
from oarlock.optimizer import Optimizer, lr
from oarlock.optimizer._machinery import docstrings
from oarlock.optimizer._machinery.checks import non_negative
from oarlock.optimizer._machinery.fronts import ParamGroup, members
from oarlock.paddle._groups import Groups, as_regularizer, listed
from oarlock.regularizer import Regularizer

Rate: TypeAlias = "float | paddle.optimizer.lr.LRScheduler"
Parameters: TypeAlias = "Iterable[paddle.Tensor] | Iterable[ParamGroup] | None"
Decay: TypeAlias = "float | paddle.regularizer.WeightDecayRegularizer | Regularizer | None"
GradClip: TypeAlias = "paddle.nn.clip.ClipGradBase | Clip | None"
#: A number, or a tensor that holds one.
Scalar: TypeAlias = "float | paddle.Tensor"
StateDict = dict[str, Any]
Signature = ParamSpec("Signature")
Result = TypeVar("Result")

#: The arguments of a constructor that are Oarlock's own, wherever Paddle's class lacks them.
OPTIONS = ("lazy_mode", "multi_precision", "master_bits", "moment_bits", "ema_decay", "offload")
#: Those that Paddle's constructors are not given, since they would refuse values that we take.
_WITHHELD = (*OPTIONS, "grad_clip", "lr_ratio")
#: Paddle drops ``LR_Scheduler`` unread if it has no scheduler, so a constant rate is kept in it.
_CONSTANT = "constant_learning_rate"


def check_eager() -> None:
    """Refuse to go on while Paddle builds a static program."""
    if not paddle.in_dynamic_mode():
        raise RuntimeError(
            "the optimizers of oarlock.paddle run only in eager (dynamic graph) mode; for a static "
            "program use paddle.optimizer, or keep the step out of to_static(full_graph=True)"
        )


def eagerly(method: Callable[Signature, Result]) -> Callable[Signature, Result]:
    """Refuse a method in static mode, and keep ``paddle.jit.to_static`` from tracing into it."""

    @functools.wraps(method)
    def untraced(*arguments: Signature.args, **keywords: Signature.kwargs) -> Result:
        check_eager()
        tracer = paddle.base.core.set_eval_frame(None)
        try:
            return method(*arguments, **keywords)
        finally:
            paddle.base.core.set_eval_frame(tracer)

    paddle.jit.marker.force_dynamic(untraced)
    return untraced


def _is_scheduler(rate: object) -> bool:
    return isinstance(rate, paddle.optimizer.lr.LRScheduler)


def _checked_rate(rate: object) -> Rate:
    if isinstance(rate, lr.LRScheduler):
        raise TypeError(
            "Paddle's callbacks step only Paddle's own schedulers; take this one from "
            "paddle.optimizer.lr, or the optimizer from oarlock.optimizer"
        )
    return rate if _is_scheduler(rate) else non_negative("learning_rate", rate)


def _items(parameters: object) -> list[Any]:
    """Return a new list of the tensors, or of copies of the groups."""
    if parameters is None:
        raise ValueError("eager mode needs the parameters; pass parameters=model.parameters()")
    if isinstance(parameters, paddle.Tensor | Mapping | set) or not isinstance(
        parameters, Iterable
    ):
        raise TypeError(
            "parameters must be a list of tensors, such as model.parameters(), or a list of "
            f"groups, not a {type(parameters).__name__}"
        )
    items = list(parameters)
    if not items or not all(isinstance(item, Mapping) for item in items):
        return listed(items)
    return [_copied(group) for group in items]


def _copied(group: Mapping[str, Any]) -> ParamGroup:
    return {**group, "params": listed(group["params"])} if "params" in group else dict(group)


class Front(paddle.optimizer.Optimizer):  # type: ignore[misc]
    r"""The base of the optimizers that Paddle programs use.

    Parameters
    ----------
    learning_rate : float or paddle.optimizer.lr.LRScheduler
        The learning rate :math:`\eta`: a number of at least 0, or one of Paddle's schedulers.
    parameters : list, optional
        The parameters to optimize, which must be given: tensors, or parameter groups. A group is a
        dict with ``params`` and options of its own, in which ``learning_rate`` is a multiplier.
    weight_decay : float or paddle.regularizer.WeightDecayRegularizer, optional
        Weight decay, as L1 or L2 regularization added to the gradient; a number is the coefficient
        of ``L2Decay``. A parameter's own regularizer replaces it. By default there is no decay.
    grad_clip : paddle.nn.clip.ClipGradBase, optional
        Gradient clipping, by one of Paddle's clips or of Oarlock's, applied before weight decay. By
        default gradients are not clipped.
    name : str, optional
        A name that becomes part of each key of the state dict, as in Paddle.
    multi_precision : bool, default False
        Master weights for mixed precision. If True, each float16 or bfloat16 parameter is updated
        with the precision of ``master_bits``. If False, it is updated directly, with stochastic
        rounding.
    """

    #: The Oarlock optimizer that takes the steps.
    _core_type: ClassVar[type[Optimizer]]
    #: The keys of a group that this class reads besides the common ones.
    _keys: ClassVar[tuple[str, ...]] = ()
    #: The attribute with the optimizer's own value for a key, where it is not ``_key``.
    _renames: ClassVar[Mapping[str, str]] = MappingProxyType({"weight_decay": "regularization"})

    _learning_rate: Rate
    _default_dict: dict[str, Any]
    _param_groups: list[Any]
    _given_parameters: list[Any]
    #: False while Paddle's constructor runs.
    _is_built = False

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("oarlock.paddle.") and hasattr(cls, "_core_type"):
            docstrings.complete(cls, cls._core_type)
        for base in cls.__mro__[cls.__mro__.index(Front) + 1 : -1]:
            is_paddles = base.__module__.partition(".")[0] == "paddle"
            if not is_paddles and issubclass(base, paddle.optimizer.Optimizer):
                raise TypeError(
                    f"{cls.__name__} would hide the methods of {base.__name__}; put "
                    f"{base.__name__} first among its bases"
                )

    def __init__(self, arguments: dict[str, Any]) -> None:
        """Take a subclass's ``locals()``: Paddle's arguments and Oarlock's options."""
        check_eager()
        unread = ("self", "__class__", "use_multi_tensor")
        given = {name: value for name, value in arguments.items() if name not in unread}
        withheld = {name: given.pop(name) for name in _WITHHELD if name in given}
        items = _items(given["parameters"])
        groups = [item for item in items if isinstance(item, dict)]
        attributes = {key: self._renames.get(key, f"_{key}") for key in self._all_keys()}
        writes_decay = attributes["weight_decay"] == "regularization"
        checker = Groups(attributes, writes_decay=writes_decay)
        for group in groups:
            checker.check(group)
        given["parameters"] = list(members(groups)) if groups else items
        if not given["parameters"]:
            raise ValueError(
                "parameters is empty; if it was a generator, it may have been used up, so make it "
                "anew"
            )
        rate = given["learning_rate"] = _checked_rate(given["learning_rate"])
        if "weight_decay" in given:
            given["weight_decay"] = self._checked_decay(given["weight_decay"])
        super().__init__(**given)

        self._learning_rate = self._first_rate = rate
        for name, value in withheld.items():
            setattr(self, f"_{name}", value)
        self._attribute_names = attributes
        self._defaults = self._default_dict.copy()
        self._groups = checker
        self._param_groups = [] if groups else self._param_groups
        self._is_built = True
        del self._given_parameters
        self._attach()
        self._follow_defaults()
        self._check_groups(groups or [{"params": []}])
        for group in groups:
            self._add_param_group(group)
        self._follow()

    # Paddle has two lists, of which some methods read one and some the other. Here they are one.
    @property
    def _parameter_list(self) -> list[Any]:
        return self._param_groups if self._is_built else self._given_parameters

    @_parameter_list.setter
    def _parameter_list(self, parameters: Iterable[Any]) -> None:
        parameters = parameters if isinstance(parameters, list) else list(parameters)
        if self._is_built:
            self._param_groups = parameters
        else:
            self._given_parameters = parameters

    def _all_keys(self) -> tuple[str, ...]:
        return ("weight_decay", "grad_clip", *self._keys)

    def _checked_decay(self, decay: object) -> object:
        """Return the constructor's ``weight_decay`` in the form that Paddle's takes."""
        return as_regularizer(decay)

    def _attach(self) -> None:
        """Make what is not part of a copy."""

    def _check_options(self, group: ParamGroup) -> None:
        """Refuse a group whose options, with the optimizer's for the rest, cannot be obeyed."""

    def _follow(self) -> None:
        """Have the core follow whatever has been done to the optimizer and its parameters."""
        raise NotImplementedError

    def _is_grouped(self) -> bool:
        return bool(self._param_groups) and isinstance(self._param_groups[0], dict)

    def _all_groups(self) -> list[ParamGroup]:
        """Return the groups, of which a plain list of parameters is one."""
        return self._param_groups if self._is_grouped() else [{"params": self._param_groups}]

    def _follow_defaults(self) -> None:
        """Read the optimizer's own options, each from its attribute or from ``_default_dict``."""
        shown = self._default_dict
        names = self._attribute_names
        keys = shown.keys() & names.keys()
        for key in keys:
            if shown[key] is not self._defaults.get(key):
                setattr(self, names[key], shown[key])
        if not isinstance(self.regularization, paddle.regularizer.WeightDecayRegularizer | None):
            self.regularization: object = as_regularizer(self.regularization)
        self._defaults = {key: getattr(self, name) for key, name in names.items()}
        for key in keys:
            shown[key] = self._defaults[key]

    def _follow_groups(self) -> list[ParamGroup]:
        """Return the groups, once they and their parameters' attributes are up to date."""
        self._follow_defaults()
        if self._is_grouped():
            self._groups.follow(self._param_groups, self._defaults)
        return self._all_groups()

    def _check_groups(self, groups: list[ParamGroup], taken: Iterable[object] = ()) -> None:
        counts = collections.Counter(map(id, taken))
        for group in groups:
            self._groups.check(group)
            self._check_options(group)
            counts.update(set(map(id, group["params"])))
        if any(count > 1 for count in counts.values()):
            raise ValueError("a parameter is in two groups; keep it in one")

    def _inherited_keys(self) -> Sequence[str]:
        """Return the keys that Paddle gives every group."""
        return ("weight_decay", "grad_clip")

    def _add_param_group(self, param_group: ParamGroup) -> None:
        if "params" in param_group:
            param_group["params"] = listed(param_group["params"])
        self._follow_defaults()
        self._check_groups([param_group], set(members(self._all_groups())))
        if self._param_groups and not self._is_grouped():
            self._param_groups = self._all_groups()
            self._groups.adopt(self._param_groups[0])
        defaults = {key: self._defaults[key] for key in self._inherited_keys()}
        self._groups.add(self._prepared(param_group), defaults)
        self._param_groups.append(param_group)

    def _prepared(self, group: ParamGroup) -> ParamGroup:
        """Return a new group, after any rewriting that Paddle's class does to it."""
        return group

    def get_lr(self) -> float:
        rate = self._learning_rate
        if callable(rate):
            return non_negative("the scheduler's rate", _checked_rate(rate)())  # type: ignore[operator]
        return non_negative("learning_rate", rate)

    def set_lr(self, value: float) -> None:
        if _is_scheduler(self._learning_rate):
            raise RuntimeError("a scheduler gives the rate; step it, or call set_lr_scheduler")
        self._learning_rate = non_negative("value", value)

    @eagerly
    def clear_grad(self, set_to_zero: bool = True) -> None:
        set_to_zero = _checks.flag("set_to_zero", set_to_zero)
        for parameter in members(self._all_groups()):
            if parameter.stop_gradient:
                continue
            parameter.clear_gradient(set_to_zero)
            if (buffer := main_grad(parameter)) is not None:
                parameter.main_grad = buffer.zero_() if set_to_zero else None

    def use_fusion_storage(self) -> NoReturn:
        raise NotImplementedError("oarlock.paddle keeps its own state, which cannot be fused")

    def _saved_rate(self) -> StateDict:
        """Return the entry of a state dict for the scheduler, or for a rate that has been set."""
        rate = self._learning_rate
        if _is_scheduler(rate):
            return {"LR_Scheduler": rate.state_dict()}  # type: ignore[union-attr]
        return {} if rate == self._first_rate else {"LR_Scheduler": {_CONSTANT: self.get_lr()}}

    def _load_state(self, state_dict: StateDict) -> None:
        """Take a state dict without its rate, or refuse it."""
        raise NotImplementedError

    def _loaded_rate(self, saved: Mapping[str, Any]) -> Rate:
        """Return the rate to go on with, having checked that a saved one suits it."""
        rate: Any = self._learning_rate
        if _is_scheduler(rate):
            may_lack = isinstance(rate, paddle.optimizer.lr.LambdaDecay)
            if _CONSTANT in saved or not (saved or may_lack):
                raise ValueError(
                    "this optimizer has a scheduler, but the saved run had none; to start the "
                    "schedule afresh, set state_dict['LR_Scheduler'] = scheduler.state_dict()"
                )
        elif _CONSTANT in saved:
            return non_negative("the saved learning rate", saved[_CONSTANT])
        elif saved:
            message = f"the saved run had a scheduler, but this one keeps its constant rate {rate}"
            warnings.warn(message, stacklevel=3)
        return rate

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, not {type(state_dict).__name__}")
        rest = dict(state_dict)
        rest.pop("StructuredToParameterName@@", None)
        saved = rest.pop("LR_Scheduler", None) or {}
        rate: Any = self._loaded_rate(saved)
        before = rate.state_dict() if saved and _is_scheduler(rate) else None
        try:
            if before is not None:
                rate.set_state_dict(saved)
            self._load_state(rest)
        except BaseException:
            if before is not None:
                rate.set_state_dict(before)
            raise
        self._learning_rate = rate

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.set_state_dict(state_dict)
