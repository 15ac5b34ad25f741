"""The base class of all optimizers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, Protocol, SupportsInt

from oarlock import _checks
from oarlock._dtypes import Array
from oarlock._engine.declarations import Slot, Stage, Transform
from oarlock._engine.record import Arguments, Options, Record, Update
from oarlock._engine.rule import Updated
from oarlock._runtime import signals
from oarlock.autograd._apply import is_symbolic
from oarlock.ir import Operation
from oarlock.nn.clip import Clip
from oarlock.optimizer._base.backward import LossMethods, Pairs
from oarlock.optimizer._base.rates import Rate as Rate
from oarlock.optimizer._base.rates import RateMethods
from oarlock.optimizer._base.state import StateMethods
from oarlock.optimizer._machinery import docstrings, groups
from oarlock.optimizer._machinery.checks import Check, non_negative, paddles_moment_bits
from oarlock.optimizer._machinery.class_reader import RESERVED, Declarations
from oarlock.optimizer._machinery.nests import Nest
from oarlock.optimizer._machinery.parameters import NO_PARAMETERS, PAIR_TYPES, Arranged
from oarlock.optimizer._machinery.stepper import Stepper
from oarlock.optimizer.lr import LRScheduler
from oarlock.regularizer import Regularizer
from oarlock.static import _training
from oarlock.tensor import Tensor
from oarlock.tensor._tensor import Settings


class Shaped(Protocol):
    """A parameter of any kind, as the hooks of a subclass are given it."""

    @property
    def shape(self) -> Sequence[int]: ...


#: No callback changes these settings, so all the parameters of a group have the same.
_UNIFORM = frozenset({"beta1", "beta2", "momentum", "epsilon"})
Decay = float | Regularizer | None


def passed_on(scope: Arguments) -> Arguments:
    """Return a constructor's arguments from its ``locals()``, to hand on to the base class."""
    return {k: v for k, v in scope.items() if k not in ("self", "__class__", "use_multi_tensor")}


class Optimizer(LossMethods, RateMethods, StateMethods):
    r"""The base class of optimizers, which update parameters in place from their gradients.

    A step checks everything first, then makes one pass over all parameters. Each gradient is
    unscaled, clipped and regularized, in that order, and is never modified.

    A subclass declares ``slots``, a tuple of :class:`Slot`, and two static methods.
    ``coefficients(rate, step, ...)`` runs once per parameter and step, in float64; its further
    arguments are the optimizer's settings. ``rule(param, grad, state, coefficients)`` updates one
    element and returns ``(param, state)``. It may also declare ``stages``, a tuple of
    :class:`Reduction` and :class:`Transform`, which run before the rule.

    Parameters
    ----------
    learning_rate : float or LRScheduler
        The learning rate :math:`\eta`: a number of at least 0, or a scheduler that gives it.
    parameters : iterable, optional
        The parameters to optimize: tensors or arrays of float16, bfloat16, float32 or float64, or
        complex arrays, which are updated as pairs of reals. Give them as a list, ``(name,
        parameter)`` pairs, parameter groups, or any nest (pytree) of dicts, lists and tuples, in
        which they are named by path. A group is a dict with ``params`` and options of its own, in
        which ``learning_rate`` is a multiplier. If omitted, :meth:`minimize` or a static program
        chooses them.
    weight_decay : float or L1Decay or L2Decay, optional
        Weight decay, as L1 or L2 regularization added to the gradient; a number is the coefficient
        of ``L2Decay``. A parameter's own regularizer replaces it. By default there is no decay.
    grad_clip : ClipGradByValue or ClipGradByNorm or ClipGradByGlobalNorm, optional
        Gradient clipping, by value, by each gradient's norm or by the global norm, applied before
        weight decay. By default gradients are not clipped.
    lazy_mode : bool, default False
        Lazy sparse updates. If True, a sparse gradient updates only the rows that it holds, and
        their state. If False, it acts as a dense gradient with zeros in the other rows.
    multi_precision : bool, default True
        Master weights for mixed precision. If True, each float16 or bfloat16 parameter is updated
        with the precision of ``master_bits``. If False, it is updated directly, with stochastic
        rounding.
    master_bits : int, default 32
        The bits of a master weight, of which 16 are the weight itself and only the rest are stored.
        32 gives float32's accuracy for 2 more bytes per weight. 24 takes 1 byte, with stochastic
        rounding.
    moment_bits : int, default 32
        The bits in which each moment of the optimizer's state is stored. 32 is the type of the
        arithmetic. 16 is bfloat16, but leaves the moments of float64 parameters as they are. 8 is
        a code with one scale for each block of 256. Both are rounded stochastically.
    use_lowprecision_moment : bool, default False
        Paddle's name for 16-bit optimizer state. True means ``moment_bits=16``; False leaves the
        choice to ``moment_bits``.
    ema_decay : float, optional
        The decay, in [0, 1), of an exponential moving average (EMA) of the weights, which starts
        from them and which ``averaged()`` puts in their place. By default none is kept.
    offload : bool, default False
        CPU offload. If True, the state of GPU parameters is kept in host memory and updated by the
        CPU, which saves GPU memory. If False, it is kept on the parameter's device.
    name : str, optional
        A name, accepted for compatibility with Paddle. It has no effect.
    **settings : float
        The hyperparameters of a subclass: values for the arguments of ``coefficients``.

    Raises
    ------
    TypeError
        If an argument has the wrong type, or a hyperparameter is unknown or missing.
    ValueError
        If the learning rate is negative, a group has an unknown key, or one name is given to two
        parameters in pairs or dicts.

    Examples
    --------
    >>> import numpy as np
    >>> import oarlock as ol
    >>> class SignSGD(ol.optimizer.Optimizer):
    ...     @staticmethod
    ...     def coefficients(rate, step):
    ...         return (rate,)
    ...     @staticmethod
    ...     def rule(param, grad, state, coefficients):
    ...         return param - coefficients[0] * np.sign(grad), state
    >>> w = np.zeros(3)
    >>> SignSGD(0.1, [w]).apply_gradients([(w, np.array([5.0, -0.01, 0.0]))])
    >>> w
    array([-0.1,  0.1,  0. ])
    """

    slots: ClassVar[tuple[Slot, ...]] = ()
    stages: ClassVar[tuple[Stage, ...]] = ()
    coefficients: ClassVar[Callable[..., tuple[float, ...]]] = staticmethod(
        lambda rate, step: (rate,)
    )
    rule: ClassVar[Callable[..., Updated]]
    #: What a subclass defines, which the guide describes, and which users do not call.
    _unlisted = ("coefficients", "rule", "rule_for", "settings_for")
    #: The check of each setting that may not be just any number.
    _setting_checks: ClassVar[dict[str, Check]] = {}
    #: The setting, if there is one, that multiplies each gradient before any penalty is added.
    _gain_setting: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("oarlock."):
            docstrings.complete(cls)

    def __init__(
        self,
        learning_rate: Rate,
        parameters: Iterable[object] | None = None,
        weight_decay: Decay = None,
        *,
        grad_clip: Clip | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        master_bits: int = 32,
        moment_bits: int = 32,
        use_lowprecision_moment: bool = False,
        ema_decay: float | None = None,
        offload: bool = False,
        name: str | None = None,
        **settings: object,
    ) -> None:
        scheduled = isinstance(learning_rate, LRScheduler)
        self._rate = learning_rate if scheduled else non_negative("learning_rate", learning_rate)
        self._declared = declared = Declarations(type(self))
        #: Those of each class that `rule_for` has chosen.
        self._chosen_rules: dict[type, Declarations] = {type(self): declared}
        self._checks = checks = declared.checks() | self._setting_checks
        given = {"weight_decay": None} | declared.defaults() | settings
        given |= {"weight_decay": weight_decay} if weight_decay is not None else {}
        given |= {"grad_clip": grad_clip, "lazy_mode": lazy_mode}
        given |= {"multi_precision": multi_precision, "master_bits": master_bits}
        given |= {"moment_bits": moment_bits, "ema_decay": ema_decay}
        if _checks.flag("use_lowprecision_moment", use_lowprecision_moment):
            chosen = None if moment_bits == 32 else moment_bits
            given["moment_bits"] = paddles_moment_bits(True, chosen)
        for key in given.keys() ^ checks.keys():
            fault = "got the unexpected" if key in given else "needs the"
            raise TypeError(f"{type(self).__name__} {fault} argument {key!r}")
        self._defaults: Arguments = {key: checks[key](key, value) for key, value in given.items()}
        self._defaults["offload"] = _checks.flag("offload", offload)
        self._open = parameters is None
        self._stepper = Stepper([])
        self._nest = Nest()
        if parameters is not None:
            self._take(parameters)

    @classmethod
    def _argument_checks(cls) -> dict[str, Check]:
        """Return the check of each argument that a parameter group may set."""
        return Declarations(cls).checks() | cls._setting_checks

    def settings_for(self, parameter: Shaped, settings: Arguments) -> Arguments:
        """Return a parameter's settings, given its group's. It is asked anew if either changes."""
        return settings

    def rule_for(self, parameter: Shaped, settings: Arguments) -> type["Optimizer"]:
        """Return the class whose declarations update a parameter that has these settings."""
        return type(self)

    def _take(self, parameters: object) -> None:
        """Add parameters, or refuse them all."""
        stepper = self._stepper
        with stepper.lock:
            rate = self.get_lr()
            nest = self._nest
            reading = groups.Reading(parameters, self._defaults, self._checks, rate, stepper, nest)
            self._add(stepper, reading.records)
            nest.extend(reading.addition)

    def _add(self, stepper: Stepper, records: list[Record]) -> None:
        self._admit(records)
        for record in records:
            record.arguments = self._arguments_for(record)
        stepper.add(self._describe, records)

    def _admit(self, records: list[Record]) -> None:
        """Look at new parameters together, before `_arguments_for` is asked about each."""

    def _arguments_for(self, record: Record) -> Arguments:
        """Return a parameter's arguments; a subclass applies its callbacks here, once."""
        return record.arguments

    def _describe(
        self, record: Record, parameter: object, array: Array, own: Settings
    ) -> tuple[Options, Update | None]:
        """Work out what a record's arguments mean for a parameter, and change nothing."""
        shown: Shaped = parameter if hasattr(parameter, "shape") else array
        given = {name: value for name, value in record.arguments.items() if name not in RESERVED}
        settings = self.settings_for(shown, given)
        owner = self.rule_for(shown, settings)
        if owner not in self._chosen_rules:
            if not (isinstance(owner, type) and issubclass(owner, Optimizer)):
                raise TypeError(f"rule_for must return a subclass of Optimizer, not {owner!r}")
            self._chosen_rules[owner] = Declarations(owner)
        declared = self._chosen_rules[owner]
        options = declared.options(record.arguments | settings, own)
        if self._gain_setting:
            options.gain = settings[self._gain_setting]
        if record.arguments.get("_maximize"):
            options.gain = -options.gain
        may_skip_zeros = self._ignores_zeros(settings) and not options.needs_every_element
        if may_skip_zeros and array.flags.c_contiguous:
            options.lazy = True  # the result is the same, in the time of the listed rows
        if options.lazy and any(isinstance(stage, Transform) for stage in declared.stages):
            raise ValueError(
                f"{owner.__name__} updates all of parameter {record.key} at once, so lazy_mode "
                "cannot apply; turn it off in that parameter's group"
            )
        return options, declared.update(settings, own)

    def _ignores_zeros(self, settings: Arguments) -> bool:
        """Say whether a gradient of zero leaves an element's weight and state as they are."""
        return False

    def _start_over(self, records: list[Record]) -> None:
        """Have these records in place of all the present ones, or refuse them."""
        old = self._stepper
        old.synchronize()
        stepper = Stepper([], old.skipped)
        stepper.common = old.common
        stepper.lock = old.lock
        if records:
            self._add(stepper, records)
        self._stepper = stepper
        self._nest = Nest.flat(len(records))

    def _change_group(
        self, indices: list[int], multiplier: float | None, changes: Arguments
    ) -> None:
        """Give the group of some records other checked arguments, or another rate multiplier."""
        stepper = self._stepper
        group = self._stepper.records[indices[0]].group
        (old,) = group["rate_factors"]
        if not changes and multiplier in (None, old):
            return
        only_numbers = all(
            self._is_plain_number(name, group.get(name), value) for name, value in changes.items()
        )
        with stepper.lock:
            group.update(changes, rate_factors=(old if multiplier is None else multiplier,))
            if only_numbers:  # schedulers change some at every step, so this must be quick
                if changes:
                    stepper.change_numbers(indices, changes)
                if multiplier not in (None, old):
                    stepper.change_multiplier(indices)
                return
            for index in indices:
                record = stepper.records[index]
                record.arguments = group
                record.arguments = self._arguments_for(record)
                stepper.invalidate(index)

    def _is_plain_number(self, name: str, old: object, new: object) -> bool:
        """Say whether a change of a setting reaches `coefficients`, and nothing else."""
        links = [link for s in self.slots for link in (s.initial, s.low_precision, s.history)]
        switches = any(slot.active == name for slot in self.slots) and bool(old) != bool(new)
        has_callbacks = name not in _UNIFORM and self._overrides("_arguments_for")
        has_hooks = self._overrides("settings_for") or self._overrides("rule_for")
        plain = name in self._declared.numbers and name not in links
        return plain and not (switches or has_callbacks or has_hooks)

    def _overrides(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(Optimizer, name)

    def _update(
        self, pairs: Pairs | Arranged | None = None, unscale: float | None = None
    ) -> SupportsInt:
        """Step with some gradients, by default the ones that the parameters hold."""
        stepper = self._stepper
        rate = self._rate
        if not stepper.records:
            raise ValueError(NO_PARAMETERS)
        if pairs is None:
            chosen = None
            gradients = stepper.adapter.gradients()
        else:
            chosen, gradients = stepper.arranged(pairs)
        step = stepper.adapter.untraced(stepper.step)
        number = rate if type(rate) is float else self.get_lr()
        return step(self._describe, chosen, gradients, number, unscale)

    def _has_own_step(self) -> bool:
        """Say whether a user has overridden `step`, which a scaler must then not go around."""
        return not type(self).step.__module__.startswith("oarlock.")

    def step(self) -> None:
        """Take one optimization step: update each parameter in place from its ``grad``.

        A parameter that is frozen or has no gradient is left alone: it neither decays nor counts
        a step. Gradients are kept, so call :meth:`clear_grad` before the next backward pass.

        Raises
        ------
        ValueError
            If the optimizer has no parameters.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([[1.0, 2.0]])
        >>> opt = ol.optimizer.SGD(0.1, parameters=[w])
        >>> (w * w).sum().backward()
        >>> opt.step()
        >>> w.numpy().round(4)
        array([[0.8, 1.6]], dtype=float32)
        """
        self._update()

    def apply_gradients(self, params_grads: object) -> list[Operation] | None:
        r"""Take one optimization step with the given gradients, in place of each ``grad``.

        Parameters
        ----------
        params_grads : dict or list or tuple or iterable
            The gradients in a nest of the same shape as ``parameters``, as ``jax.grad`` returns
            them, or ``(parameter, gradient)`` pairs. A gradient is a tensor or array of the
            parameter's shape, in any float dtype and memory layout, a ``SparseRows``, a
            ``scipy.sparse`` matrix or array, or None to leave that parameter alone. That of a
            complex parameter is :math:`\partial L/\partial x + i\,\partial L/\partial y`, as in
            PyTorch, so conjugate what ``jax.grad`` returns.

        Returns
        -------
        list or None
            In static mode, the update operations appended to the program. In eager mode, None.

        Raises
        ------
        TypeError
            If a nest has another kind of container than the parameters have in that place.
        ValueError
            If a nest has a missing or extra leaf, or a gradient has the wrong shape; or if the
            pairs are an exhausted iterator or hold a parameter that this optimizer lacks.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([[1.0, 2.0]])
        >>> opt = ol.optimizer.SGD(0.1, parameters=[w])
        >>> opt.apply_gradients([(w, ol.to_tensor([[2.0, 4.0]]))])
        >>> w.numpy().round(4)
        array([[0.8, 1.6]], dtype=float32)
        >>> v = ol.Parameter([[1.0, 2.0]])
        >>> opt = ol.optimizer.SGD(0.1, parameters={"layer": {"v": v}})
        >>> opt.apply_gradients({"layer": {"v": ol.to_tensor([[2.0, 4.0]])}})
        >>> v.numpy().round(4)
        array([[0.8, 1.6]], dtype=float32)
        """
        given = self._nest.read(params_grads, self._stepper, "params_grads")
        if isinstance(given, Arranged):
            first = given.gradients[0] if given.gradients else None
        else:
            first = given[0][-1] if given and type(given[0]) in PAIR_TYPES and given[0] else None
        if isinstance(first, Tensor) and is_symbolic(first):
            pairs = self._stepper.paired(given) if isinstance(given, Arranged) else given
            if self._open:
                self._include([pair[0] for pair in pairs])
            return _training.append_update(pairs, self.apply_gradients)
        self._update(given)
        return None

    def clear_grad(self, set_to_zero: bool = False) -> None:
        """Clear the gradient of every parameter, so that the next backward pass starts afresh.

        Parameters
        ----------
        set_to_zero : bool, default False
            If True, gradients are filled with zeros, so the next step still applies momentum and
            weight decay. If False, they become None, and a step skips those parameters.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([1.0, 2.0])
        >>> opt = ol.optimizer.SGD(0.1, parameters=[w])
        >>> w.sum().backward()
        >>> opt.clear_grad()
        >>> print(w.grad)
        None
        """
        set_to_zero = set_to_zero is not False and _checks.flag("set_to_zero", set_to_zero)
        adapter = self._stepper.adapter
        adapter.untraced(adapter.clear)(set_to_zero)

    def clear_gradients(self, set_to_zero: bool = False) -> None:
        """Clear the gradient of every parameter: an alias of :meth:`clear_grad`.

        Parameters
        ----------
        set_to_zero : bool, default False
            If True, gradients are filled with zeros, so the next step still applies momentum and
            weight decay. If False, they become None, and a step skips those parameters.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([1.0, 2.0])
        >>> opt = ol.optimizer.SGD(0.1, parameters=[w])
        >>> w.sum().backward()
        >>> opt.clear_gradients(set_to_zero=True)
        >>> w.grad.tolist()
        [0.0, 0.0]
        """
        self.clear_grad(set_to_zero)

    def add_param_group(self, group: Mapping[str, object]) -> None:
        """Add a parameter group, as when a frozen part of a model starts to train.

        The other parameters keep their state, and the new ones start afresh.

        Parameters
        ----------
        group : dict
            ``params`` and any options of the group's own, as in the constructor's ``parameters``.
            Its ``learning_rate`` is a multiplier.

        Raises
        ------
        TypeError
            If ``group`` is not a dict.
        ValueError
            If a parameter or a name is in another group already, or an option is unknown or out of
            range. Nothing is changed.

        Examples
        --------
        >>> import oarlock as ol
        >>> head, body = ol.Parameter([[1.0, 2.0]]), ol.Parameter([[3.0, 4.0]])
        >>> opt = ol.optimizer.SGD(0.1, parameters={"head": head})
        >>> opt.add_param_group({"params": {"body": body}})
        >>> (head * head + body * body).sum().backward()
        >>> opt.step()
        >>> list(opt.state_dict()["state"]), body.numpy().round(4)
        (['head', 'body'], array([[2.4, 3.2]], dtype=float32))
        """
        if not isinstance(group, Mapping):
            raise TypeError(
                f"group must be a dict with the key 'params', not {type(group).__name__}"
            )
        with signals.deferred():
            self._take([group])

    def __repr__(self) -> str:
        count = len(self._stepper.records)
        return f"<{type(self).__name__} over {count} parameters, rate {self.get_lr():g}>"
