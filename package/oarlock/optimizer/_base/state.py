"""The methods of an optimizer that read and write its state."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from oarlock import _checks
from oarlock._runtime import devices, signals
from oarlock.optimizer._base.average import AverageMethods
from oarlock.optimizer._base.rates import Rate
from oarlock.optimizer._machinery import checkpoint, identity, open_state
from oarlock.tensor._types import TensorLike


class StateMethods(AverageMethods):
    _rate: Rate

    def state_of(self, parameter: object) -> MutableMapping[str, Any]:
        """Return the live state of one parameter, to inspect it or to change it.

        Writing into one of its arrays, assigning to an entry and ``clear()``, which starts the
        parameter afresh, all reach the next step. An assigned value is copied.

        Parameters
        ----------
        parameter : Tensor or array or str
            One of the optimizer's parameters, or its name.

        Returns
        -------
        mapping
            ``"step"``, and an array for each slot, on the device that holds the state. A slot that
            is stored in 16 bits is read as a float32 copy on the CPU, which refuses writes.

        Raises
        ------
        ValueError
            If the optimizer has no such parameter.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([[1.0, 2.0]])
        >>> opt = ol.optimizer.Momentum(0.1, parameters={"w": w})
        >>> (w * w).sum().backward()
        >>> opt.step()
        >>> state = opt.state_of("w")
        >>> state["step"], list(state)
        (1, ['step', 'velocity'])
        >>> state.clear()
        >>> opt.state_dict()["state"]
        {'w': {'step': 0}}
        """
        with self._stepper.lock:
            index = self._stepper.find("parameter", parameter)
        return open_state.LiveState(self._stepper, self._describe, index)

    def replace_parameter(
        self, old: object, new: object, *, rows: TensorLike | None = None
    ) -> None:
        """Replace a parameter by another that continues its state, as when pruning or adding rows.

        The new one takes the old one's name, group and step count.

        Parameters
        ----------
        old : Tensor or array or str
            One of the optimizer's parameters, or its name.
        new : Tensor or array
            The parameter to update from now on. It may be ``old`` itself, with other ``data``.
        rows : array_like, optional
            For each index along the first axis of ``new``, the index in ``old`` whose state it
            takes, or -1 to start afresh; or a boolean mask of the rows of ``old`` to keep. By
            default the shapes must be equal, and all the state is kept.

        Raises
        ------
        ValueError
            If the optimizer lacks ``old`` or already has ``new``, or if the shapes and ``rows`` do
            not agree. Nothing is changed.

        Examples
        --------
        >>> import oarlock as ol
        >>> w = ol.Parameter([[1.0, 2.0], [3.0, 4.0]])
        >>> opt = ol.optimizer.Momentum(0.1, parameters={"w": w})
        >>> (w * w).sum().backward()
        >>> opt.step()
        >>> grown = ol.Parameter([[3.0, 4.0], [0.0, 0.0], [0.0, 0.0]])
        >>> opt.replace_parameter(w, grown, rows=[1, -1, -1])  # drop the first row, and add two
        >>> state = opt.state_dict()["state"]["w"]
        >>> {name: value.shape for name, value in state.items() if name != "step"}
        {'velocity': (3, 2)}
        """
        if not devices.is_array(new):
            raise TypeError(f"new must be a tensor or an array, not {type(new).__name__}")
        stepper = self._stepper
        with stepper.lock:
            stepper.check_not_averaging("replace_parameter")
            index = stepper.find("old", old)
            stepper.synchronize()
            record = stepper.records[index]
            if new is not record.parameter or stepper.described_with[index] is None:
                stepper.refresh(self._describe, [index])
            change = stepper.replacement(self._describe, index, new)
            with stepper.adapter.in_order():
                state = open_state.carried_over(record, change, rows)
            with signals.deferred():
                stepper.replace(index, change, state)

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
        self._stepper.synchronize()
        return self._stepper.skipped

    def state_dict(self, *, copy: bool = True) -> dict[str, Any]:
        """Return the optimizer's state dict, for a checkpoint from which training resumes exactly.

        It includes the learning rate or the scheduler's state, but not the parameters themselves.

        Parameters
        ----------
        copy : bool, default True
            True copies the state to host memory. False takes no more memory: it holds the live
            arrays, on their own device, so save it before the next step changes them.

        Returns
        -------
        dict
            The state, as plain arrays and numbers. ``"state"`` is keyed by the parameters' names,
            or by position where they have none. ``"kind"`` and ``"settings"`` record the optimizer
            and its hyperparameters.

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
        rate = self._rate
        stepper = self._stepper
        with stepper.lock:
            stepper.check_not_averaging("state_dict")
            state = checkpoint.snapshot(stepper, copy=_checks.flag("copy", copy))
        pace = {"LR_Scheduler": rate.state_dict()} if callable(rate) else {"learning_rate": rate}
        kind = identity.kind_of(type(self))
        settings = identity.settings_of(stepper.records)
        return {
            "kind": kind,
            "settings": settings,
            **pace,
            "skipped_steps": stepper.skipped,
            **state,
        }

    def set_state_dict(self, state_dict: Mapping[str, object]) -> None:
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
        self._stepper.check_not_averaging("set_state_dict")
        with signals.deferred():
            self._rate = checkpoint.restore(
                state_dict, type(self), self._stepper, self._describe, self._rate
            )
