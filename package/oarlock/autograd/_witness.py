"""An identity that notices a backward pass, by which a scaler learns which gradients it scaled."""

from collections.abc import Callable

from oarlock.autograd._primitive import Emit, Operand, Primitive, like

#: How many times a backward pass has gone through a witness.
passes = 0


def _notify(
    emit: Emit[Operand],
    i: int,
    g: Operand,
    result: Operand,
    x: Operand,
    callback: Callable[[], None],
) -> Operand:
    global passes
    passes += 1
    callback()
    return g


WITNESS = Primitive(
    "witness",
    like(0),
    None,
    _notify,
    settings=("callback",),
    forward=lambda xp, x, callback: x,
    takes="raw",
)
