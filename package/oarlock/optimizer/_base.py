"""The base class of all optimizers."""

import inspect
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

from oarlock import _checks, autograd
from oarlock import _engine as engine
from oarlock._engine import Entry, Slot
from oarlock._runtime import signals
from oarlock.nn.clip import Clip
from oarlock.optimizer import _checkpoint, _docstrings, _groups, _identity
from oarlock.optimizer._declarations import Check, Declarations, non_negative
from oarlock.optimizer._frameworks import framework_of
from oarlock.optimizer._groups import Member
from oarlock.optimizer._stepper import Stepper
from oarlock.optimizer.lr import LRScheduler
from oarlock.regularizer import Regularizer
from oarlock.static import _training
from oarlock.tensor import Tensor

Rate = float | LRScheduler
Decay = float | Regularizer | None
Pairs = list[tuple[Any, Any]]
_NO_PARAMETERS = "the optimizer has no parameters; pass parameters= when making it"


def arguments(scope: dict[str, Any]) -> dict[str, Any]:
    """Return a constructor's arguments from its ``locals()``, to hand on to the base class."""
    return {k: v for k, v in scope.items() if k not in ("self", "__class__", "use_multi_tensor")}


class Optimizer:
    r"""The base class of optimizers, which update parameters in place from their gradients.

    A step checks everything first, then makes one pass over all parameters. Each gradient is
    unscaled, clipped and regularized, in that order, and is never modified.

    A subclass declares ``slots``, a tuple of :class:`Slot`, and two static methods.
    ``coefficients(rate, step, ...)`` runs once per parameter and step, in float64; its further
    arguments are the optimizer's settings. ``rule(param, grad, state, coefficients)`` updates one
    element and returns ``(param, state)``.

    Parameters
    ----------
    learning_rate : float or LRScheduler
        The learning rate :math:`\eta`: a number of at least 0, or a scheduler that gives it.
    parameters : iterable, optional
        The parameters to optimize: tensors or arrays of float16, bfloat16, float32 or float64,
        given as a list, ``(name, parameter)`` pairs, a dict by name, or parameter groups. A group
        is a dict with ``params`` and options of its own, in which ``learning_rate`` is a
        multiplier. If omitted, :meth:`minimize` or a static program chooses them.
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
        in a float32 copy, which takes 4 more bytes per weight. If False, it is updated directly,
        with stochastic rounding.
    use_lowprecision_moment : bool, default False
        16-bit optimizer state. If True, moments are stored as bfloat16 with stochastic rounding,
        which halves their memory. If False, they are float32. Those of float64 parameters are
        always float64.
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
    coefficients: ClassVar[Callable[..., Any]] = staticmethod(lambda rate, step: (rate,))
    rule: ClassVar[Callable[..., Any]]
    #: Declarations, which the class's docstring describes, and which users do not call.
    _unlisted = ("coefficients", "direction", "rule")
    #: The check of each setting that may not be just any number.
    _setting_checks: ClassVar[dict[str, Check]] = {}

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("oarlock."):
            _docstrings.complete(cls)

    def __init__(
        self,
        learning_rate: Rate,
        parameters: Iterable[Any] | None = None,
        weight_decay: Decay = None,
        *,
        grad_clip: Clip | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        use_lowprecision_moment: bool = False,
        offload: bool = False,
        name: str | None = None,
        **settings: Any,
    ) -> None:
        scheduled = isinstance(learning_rate, LRScheduler)
        self._rate = learning_rate if scheduled else non_negative("learning_rate", learning_rate)
        self._declared = declared = Declarations(type(self))
        self._checks = checks = declared.checks() | self._setting_checks
        given = {"weight_decay": None} | declared.defaults | settings
        given |= {"weight_decay": weight_decay} if weight_decay is not None else {}
        given |= {"grad_clip": grad_clip, "lazy_mode": lazy_mode}
        given |= {"multi_precision": multi_precision}
        given |= {"use_lowprecision_moment": use_lowprecision_moment}
        for key in given.keys() ^ checks.keys():
            fault = "got the unexpected" if key in given else "needs the"
            raise TypeError(f"{type(self).__name__} {fault} argument {key!r}")
        self._defaults = {key: checks[key](key, value) for key, value in given.items()}
        self._defaults["offload"] = _checks.flag("offload", offload)
        self._open = parameters is None
        self._stepper = Stepper([])
        if parameters is not None:
            self._take(parameters)

    def _take(self, parameters: Any) -> None:
        """Add parameters, or refuse them all."""
        old = self._stepper
        members = _groups.read(parameters, self._defaults, self._checks, self.get_lr(), old.members)
        self._admit(members)
        for member in members:
            member.options = self._options_for(member)
        stepper = Stepper(old.members + members)
        engine.check_entries(stepper.entries(self._entry))
        old.forget_plan()
        stepper.skipped = old.skipped
        stepper.claim = old.claim
        stepper.claim.update(stepper.holder.arrays())
        self._stepper = stepper

    def _admit(self, members: list[Member]) -> None:
        """Look at new parameters together, before `_options_for` is asked about each."""

    def _options_for(self, member: Member) -> dict[str, Any]:
        """Return a parameter's options; a subclass applies its callbacks here, once."""
        return member.options

    def _entry(self, member: Member, array: Any, options: dict[str, Any]) -> Entry:
        return self._declared.entry(member.key, array, member.state, options)

    def _update(self, gradients: list[Any] | None = None, unscale: float | None = None) -> Any:
        """Step with a gradient or None for each parameter, by default the ones that they hold."""
        stepper = self._stepper
        if not stepper.members:
            raise ValueError(_NO_PARAMETERS)
        if gradients is None:
            gradients = stepper.holder.gradients()
        rate = self._rate
        step = (
            stepper.step if stepper.holder.shield is None else stepper.holder.shield(stepper.step)
        )
        return step(self._entry, gradients, rate if type(rate) is float else self.get_lr(), unscale)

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

    def apply_gradients(self, params_grads: Iterable[tuple[Any, Any]]) -> Any:
        """Take one optimization step with the given gradients, in place of each ``grad``.

        Parameters
        ----------
        params_grads : iterable
            ``(parameter, gradient)`` pairs. A gradient is a tensor or array of the parameter's
            shape, in any float dtype and memory layout, a ``SparseRows``, or None to leave that
            parameter alone.

        Returns
        -------
        list or None
            In static mode, the update operations appended to the program. In eager mode, None.

        Raises
        ------
        ValueError
            If ``params_grads`` is an exhausted iterator, holds a parameter that this optimizer
            lacks, or holds a gradient of the wrong shape.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([[1.0, 2.0]])
        >>> opt = ol.optimizer.SGD(0.1, parameters=[w])
        >>> opt.apply_gradients([(w, ol.to_tensor([[2.0, 4.0]]))])
        >>> w.numpy().round(4)
        array([[0.8, 1.6]], dtype=float32)
        """
        unstarted = inspect.isgenerator(params_grads) and params_grads.gi_frame is not None
        pairs = list(params_grads)
        if not pairs and isinstance(params_grads, Iterator) and not unstarted:
            raise ValueError(
                "params_grads is an iterator that has been used up; make it anew for each step"
            )
        first = pairs[0] if pairs and isinstance(pairs[0], tuple | list) else ()
        if first and isinstance(first[-1], Tensor) and _training.is_symbolic(first[-1]):
            if self._open:
                self._include([pair[0] for pair in pairs])
            return _training.append_update(pairs, self.apply_gradients)
        if not self._stepper.members:
            raise ValueError(_NO_PARAMETERS)
        self._update(self._stepper.arranged(pairs))
        return None

    def _include(self, parameters: list[Any]) -> None:
        """Make sure of having these parameters, which only an optimizer given none may add."""
        new = [p for p in parameters if self._stepper.position(p) is None]
        if new and not self._open:
            raise ValueError(f"{reprlib.repr(new[0])} is not among the optimizer's parameters")
        if new:
            self._take(new)

    def _chosen(self, parameters: Any) -> list[Any] | None:
        if parameters is None:
            return None if self._open else [member.given for member in self._stepper.members]
        members = self._stepper.members
        by_name = {member.name: member.given for member in members if member.name}
        if isinstance(parameters, list | tuple):
            parameters = [by_name.get(p, p) if isinstance(p, str) else p for p in parameters]
        chosen = [parameter for _, parameter in _groups.named(parameters)]
        self._include(chosen)
        return chosen

    def backward(
        self,
        loss: Tensor,
        startup_program: Any = None,
        parameters: Iterable[Any] | None = None,
        no_grad_set: Iterable[Any] | None = None,
    ) -> Pairs:
        """Run backpropagation from a loss, and return the gradients without updating anything.

        If ``loss.backward()`` has already run, its gradients are used. In static mode, the gradient
        operations are appended to the program.

        Parameters
        ----------
        loss : Tensor
            The loss to minimize. For a PyTorch or Paddle tensor, call ``loss.backward()`` first.
        startup_program : Program, optional
            Has no effect, since the optimizer's state is created at the first step. It is accepted
            for compatibility with Paddle.
        parameters : iterable, optional
            The parameters to train, or their names. By default, all of the optimizer's.
        no_grad_set : iterable, optional
            Tensors, or their names, to treat as constants: no gradient flows to or through them.
            By default there are none.

        Returns
        -------
        list
            ``(parameter, gradient)`` pairs for :meth:`apply_gradients`.

        Raises
        ------
        TypeError
            If ``loss`` is not a tensor.
        ValueError
            If ``parameters`` holds one that this optimizer lacks.
        RuntimeError
            If ``loss`` has ``stop_gradient=True``, or is PyTorch's or Paddle's and no parameter has
            a gradient.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([1.0, 2.0])
        >>> opt = ol.optimizer.SGD(0.1, parameters=[w])
        >>> [gradient.tolist() for _, gradient in opt.backward((w * w).sum())]
        [[2.0, 4.0]]
        """
        ours = isinstance(loss, Tensor)
        if not ours and not framework_of(loss):
            raise TypeError(f"loss must be a Tensor, not {reprlib.repr(loss)}")
        chosen = self._chosen(parameters)
        if ours and _training.is_symbolic(loss):
            return _training.append_backward(loss, chosen, no_grad_set)
        if chosen is None:
            raise ValueError("pass parameters= to the optimizer or to this call")
        stopped = _groups.resolve(no_grad_set, self._stepper.members)
        if ours and not loss._backward_done:
            autograd.backward(loss, stop_at=stopped)
        left_out = set(map(id, stopped))
        held = zip(self._stepper.members, self._stepper.holder.gradients(), strict=True)
        live = {id(member.given): gradient for member, gradient in held if gradient is not None}
        if not ours and not live:
            raise RuntimeError(
                f"no parameter has a gradient; for a {framework_of(loss)} loss, call "
                "loss.backward() first"
            )
        chosen = [each for each in chosen if id(each) in live and id(each) not in left_out]
        return [(each, each.grad if ours else live[id(each)]) for each in chosen]

    def minimize(
        self,
        loss: Tensor,
        startup_program: Any = None,
        parameters: Iterable[Any] | None = None,
        no_grad_set: Iterable[Any] | None = None,
    ) -> tuple[list[Any], Pairs]:
        """Minimize a loss by one step: run :meth:`backward`, then update the parameters.

        In static mode, the gradient and update operations are appended to the program instead.

        Parameters
        ----------
        loss : Tensor
            The loss to minimize. For a PyTorch or Paddle tensor, call ``loss.backward()`` first.
        startup_program : Program, optional
            Has no effect, since the optimizer's state is created at the first step. It is accepted
            for compatibility with Paddle.
        parameters : iterable, optional
            The parameters to train, or their names. By default, all of the optimizer's.
        no_grad_set : iterable, optional
            Tensors, or their names, to treat as constants: no gradient flows to or through them.
            By default there are none.

        Returns
        -------
        tuple
            ``(optimize_ops, params_grads)``: the list of update operations, which is empty in
            eager mode, and the list of ``(parameter, gradient)`` pairs.

        Raises
        ------
        TypeError
            If ``loss`` is not a tensor.
        ValueError
            If ``loss`` has gradients, but none for a parameter that is being trained.
        RuntimeError
            If ``loss`` has ``stop_gradient=True``, or is PyTorch's or Paddle's and no parameter has
            a gradient.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([[1.0, 2.0]])
        >>> opt = ol.optimizer.SGD(0.1, parameters=[w])
        >>> optimize_ops, params_grads = opt.minimize((w * w).sum())
        >>> params_grads[0][1].tolist()
        [[2.0, 4.0]]
        >>> w.numpy().round(4)
        array([[0.8, 1.6]], dtype=float32)
        """
        if isinstance(loss, Tensor) and _training.is_symbolic(loss):
            chosen = self._chosen(parameters)
            ops, pairs = _training.append_minimize(loss, chosen, no_grad_set, self.apply_gradients)
            self._include([parameter for parameter, _ in pairs])
            return ops, pairs
        pairs = self.backward(loss, startup_program, parameters, no_grad_set)
        if not pairs:
            raise ValueError(_training.NOTHING_TO_MINIMIZE)
        self.apply_gradients(pairs)
        return [], pairs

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
        self._stepper.holder.clear(set_to_zero)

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

    def get_lr(self) -> float:
        """Return the learning rate that the next step will use.

        Returns
        -------
        float
            The current learning rate, before any multiplier of a group or a parameter.

        Examples
        --------
        >>> import oarlock as ol
        >>> scheduler = ol.optimizer.lr.StepDecay(0.5, step_size=1, gamma=0.5)
        >>> opt = ol.optimizer.Adam(scheduler, parameters=[ol.Parameter([0.0])])
        >>> scheduler.step()
        >>> opt.get_lr()
        0.25
        """
        rate = self._rate
        return non_negative("the scheduler's rate", rate()) if callable(rate) else rate

    def set_lr(self, value: float) -> None:
        """Set the learning rate to a constant, from the next step on.

        Parameters
        ----------
        value : float
            The new learning rate, a finite number of at least 0.

        Raises
        ------
        RuntimeError
            If a scheduler controls the learning rate.
        ValueError
            If ``value`` is negative or not finite.

        Examples
        --------
        >>> import oarlock as ol
        >>> opt = ol.optimizer.Adam(0.1, parameters=[ol.Parameter([0.0])])
        >>> opt.set_lr(0.01)
        >>> opt.get_lr()
        0.01
        """
        if isinstance(self._rate, LRScheduler):
            raise RuntimeError("a scheduler gives the rate; step it, or call set_lr_scheduler")
        self._rate = non_negative("value", value)

    def set_lr_scheduler(self, scheduler: LRScheduler) -> None:
        """Set the learning rate scheduler, which replaces the current rate or scheduler.

        Parameters
        ----------
        scheduler : LRScheduler
            The learning rate scheduler. The optimizer only reads its rate, so call its ``step()``
            yourself.

        Raises
        ------
        TypeError
            If ``scheduler`` is not an ``LRScheduler``.

        Examples
        --------
        >>> import oarlock as ol
        >>> opt = ol.optimizer.Adam(0.1, parameters=[ol.Parameter([0.0])])
        >>> opt.set_lr_scheduler(ol.optimizer.lr.CosineAnnealingDecay(0.5, T_max=10))
        >>> opt.get_lr()
        0.5
        """
        if not isinstance(scheduler, LRScheduler):
            raise TypeError(f"scheduler must be an LRScheduler, not {reprlib.repr(scheduler)}")
        self._rate = scheduler

    @property
    def skipped_steps(self) -> int:
        """The number of steps that a clip by norm or a scaler skipped for a NaN or Inf gradient.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([1.0, 2.0])
        >>> opt = ol.optimizer.SGD(0.1, parameters=[w])
        >>> w.grad = [float("inf"), 4.0]
        >>> ol.amp.GradScaler().step(opt)
        >>> opt.skipped_steps, w.tolist()
        (1, [1.0, 2.0])
        """
        self._stepper.settle()
        return self._stepper.skipped

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state dict, for a checkpoint from which training resumes exactly.

        It includes the learning rate or the scheduler's state, but not the parameters themselves.

        Returns
        -------
        dict
            A copy of the state, as plain arrays and numbers. ``"state"`` is keyed by the
            parameters' names, or by position where they have none. ``"kind"`` and ``"settings"``
            record the optimizer and its hyperparameters.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([[1.0, 2.0]])
        >>> opt = ol.optimizer.Momentum(0.1, parameters={"w": w})
        >>> (w * w).sum().backward()
        >>> opt.step()
        >>> state = opt.state_dict()
        >>> state["learning_rate"], list(state["state"]["w"])
        (0.1, ['step', 'velocity'])
        """
        rate, stepper = self._rate, self._stepper
        with stepper.lock:
            stepper.settle()
            state = {member.key: _checkpoint.snapshot(member.state) for member in stepper.members}
        pace = {"LR_Scheduler": rate.state_dict()} if callable(rate) else {"learning_rate": rate}
        origin = {
            "kind": _identity.kind_of(type(self)),
            "settings": _identity.record(stepper.members),
        }
        return {**origin, **pace, "skipped_steps": stepper.skipped, "state": state}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a state dict, to resume training from a checkpoint.

        Its arrays are copied. The optimizer keeps the hyperparameters that it was built with, and
        warns of any that differ from the saved ones.

        Parameters
        ----------
        state_dict : dict
            A state dict from :meth:`state_dict`, or from PyTorch's or Paddle's Adam, AdamW or
            momentum SGD.

        Raises
        ------
        ValueError
            If another kind of optimizer saved it, or it does not fit the parameters or the options.
            Nothing is changed.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([[1.0, 2.0]])
        >>> opt = ol.optimizer.Momentum(0.1, parameters={"w": w})
        >>> (w * w).sum().backward()
        >>> opt.step()
        >>> resumed = ol.optimizer.Momentum(0.5, parameters={"w": ol.Parameter(w.tolist())})
        >>> resumed.set_state_dict(opt.state_dict())
        >>> resumed.get_lr(), list(resumed.state_dict()["state"]["w"])
        (0.1, ['step', 'velocity'])
        """
        with signals.deferred():
            self._rate = _checkpoint.restore(
                state_dict, type(self), self._stepper, self._entry, self._rate
            )

    def __repr__(self) -> str:
        count = len(self._stepper.members)
        return f"<{type(self).__name__} over {count} parameters, rate {self.get_lr():g}>"
