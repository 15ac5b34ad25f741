"""Making one call among many fail, or take a signal."""

import itertools
import signal


def at_call(monkeypatch, owner, name, number, mishap):
    """Before the given call of a function, raise an exception class or send a signal."""
    function, calls = getattr(owner, name), itertools.count(1)

    def replacement(*arguments, **options):
        if next(calls) == number:
            if not isinstance(mishap, signal.Signals):
                raise mishap
            signal.raise_signal(mishap)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, replacement)
