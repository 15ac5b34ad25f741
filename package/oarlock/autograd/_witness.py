"""An identity that notices a backward pass, by which a scaler learns which gradients it scaled."""

from collections.abc import Callable
from typing import Any

from oarlock.autograd._primitive import Emit, Primitive, like

#: How many times a backward pass has gone through a witness.
passes = 0


def _notify(emit: Emit, i: int, g: Any, result: Any, x: Any, callback: Callable[[], None]) -> Any:
    global passes
    passes += 1
    callback()
    return g


WITNESS = Primitive(
    "witness", like(0), lambda xp, x, callback: x, _notify, settings=("callback",), takes="raw"
)
