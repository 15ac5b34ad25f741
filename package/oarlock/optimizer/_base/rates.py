"""The methods of an optimizer that concern its learning rate."""

from oarlock import _checks
from oarlock.optimizer._base.paddle_names import PaddleNames
from oarlock.optimizer._machinery.checks import non_negative
from oarlock.optimizer.lr import LRScheduler

Rate = float | LRScheduler


class RateMethods(PaddleNames):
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
            raise TypeError(f"scheduler must be an LRScheduler, not {_checks.shown(scheduler)}")
        self._rate = scheduler
