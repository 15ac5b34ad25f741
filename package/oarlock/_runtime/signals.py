"""Holding signals back while a change that takes several statements is under way.

Python runs a signal's handler between any two statements. One that raises, as Ctrl-C's does, would
leave half a change, and one that saves a checkpoint would save it.
"""

import _signal  # type: ignore[import-not-found]  # `signal` takes 1 us to wrap each result
import contextlib
import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from oarlock._runtime.assumptions import require

_SIGNALS = sorted(_signal.valid_signals())
_Action = ctypes.c_char * 256  # room for any system's struct sigaction
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0

Surrounding = Callable[[], contextlib.AbstractContextManager[object]]
_Handler = Callable[[int, FrameType | None], object]


@functools.cache
def _check_action_size() -> None:
    """Have the system fill a buffer with room to spare, and see that it leaves that room alone."""
    spare = b"\xa5" * 4096
    size = ctypes.sizeof(_Action)
    buffer = ctypes.create_string_buffer(bytes(size) + spare, size + len(spare))
    _sigaction(_signal.SIGINT, None, buffer)
    require(buffer.raw[size:] == spare, f"struct sigaction fits in {size} bytes", "Python")


def _replace(number: int, handler: _Handler) -> None:
    """Change Python's handler, and keep any native one in front of it, such as faulthandler's."""
    action = _Action()
    _sigaction(number, None, action)
    _signal.signal(number, handler)
    _sigaction(number, action, None)


class deferred:
    """A context that runs to its end, and only then the handler of each signal that came."""

    def __init__(self) -> None:
        self._handlers: dict[int, _Handler] = {}
        self._waiting: list[tuple[int, FrameType | None]] = []
        self._process = os.getpid()
        #: If handlers run at once, what they run inside.
        self._surrounding: Surrounding | None = None

    def __enter__(self) -> "deferred":
        if threading.current_thread() is threading.main_thread():  # handlers run only there
            _check_action_size()
            caught = itertools.compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS)))
            self._handlers = {number: _signal.getsignal(number) for number in caught}
            try:
                for number in self._handlers:
                    _replace(number, self._receive)
            except BaseException:  # from a handler that had not been replaced yet
                self.__exit__()
                raise
        return self

    def __exit__(self, *error: object) -> None:
        self._surrounding = contextlib.nullcontext  # in case a handler stops the loop
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) == self._receive:  # or else the body has set its own
                _replace(number, handler)
        self._deliver()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a forked child may never leave the context
            self._handlers[number](number, frame)
            return
        self._waiting.append((number, frame))
        self._deliver()

    def _deliver(self) -> None:
        surrounding = self._surrounding
        if surrounding is None or not self._waiting:
            return
        waiting, self._waiting = self._waiting, []
        with surrounding(), contextlib.ExitStack() as stack:  # each runs, though another raises
            for number, frame in reversed(waiting):
                stack.callback(self._handlers[number], number, frame)

    @contextlib.contextmanager
    def lifted(self, surrounding: Surrounding) -> Iterator[None]:
        """Let handlers run at once, each inside a context that shows them a whole state."""
        self._surrounding = surrounding
        try:
            self._deliver()
            yield
        finally:
            self._surrounding = None
