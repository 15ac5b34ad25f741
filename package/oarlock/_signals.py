"""Holding signals back while a change that takes several statements is under way.

Python runs a signal's handler between any two statements. One that raises, as Ctrl-C's does, would
leave half a change, and one that saves a checkpoint would save it.
"""

import _signal  # type: ignore[import-not-found]  # `signal` takes 1 us to wrap each result
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = sorted(_signal.valid_signals())
#: Python's own handler of Ctrl-C, which only raises.
CTRL_C: Callable[..., Any] = _signal.default_int_handler


@contextlib.contextmanager
def deferred(but: Callable[..., Any] | None = None) -> Iterator[None]:
    """Run the body to its end, and only then the handler of each signal that came meanwhile.

    The handler ``but`` still runs at once.
    """
    if threading.current_thread() is not threading.main_thread():  # handlers run only there
        yield
        return
    caught = itertools.compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS)))
    handlers = {number: each for number in caught if (each := _signal.getsignal(number)) is not but}
    received = []
    holding = True

    def receive(number: int, frame: Any) -> None:
        if holding:
            received.append((number, frame))
        else:  # another handler raised before this one was put back
            handlers[number](number, frame)

    try:
        for number in handlers:
            _signal.signal(number, receive)
        yield
    finally:
        holding = False
        for number, handler in handlers.items():
            if _signal.getsignal(number) is receive:  # or else the body has set its own
                _signal.signal(number, handler)
        if received:
            with contextlib.ExitStack() as stack:  # each runs, even if an earlier one raises
                for number, frame in reversed(received):
                    stack.callback(handlers[number], number, frame)
