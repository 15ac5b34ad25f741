"""The adapter of Paddle's tensors."""

import contextlib
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock import _checks, regularizer
from oarlock._adapters.base import Chosen
from oarlock._adapters.frameworks import Foreign, FrameworkAdapter, clear_main_grad, main_grad
from oarlock._dtypes import Array
from oarlock._engine.record import picked
from oarlock._runtime import lazy
from oarlock.nn import clip
from oarlock.tensor import SparseRows
from oarlock.tensor._tensor import Settings

#: A parameter's need_clip, its regularizer, that one's coefficient, and its rate multiplier.
Attributes = tuple[Any, Any, Any, Any]

_UNSET: Attributes = (True, None, None, 1.0)
_MAIN_GRADS = itertools.repeat("main_grad")
_EMPTY: dict[str, Any] = {}
#: By the module and name of a class of Paddle's, our own, and the attributes that it is made from.
_COUNTERPARTS: dict[tuple[str, str], tuple[type, tuple[str, ...]]] = {
    ("paddle.regularizer", "L1Decay"): (regularizer.L1Decay, ("_coeff",)),
    ("paddle.regularizer", "L2Decay"): (regularizer.L2Decay, ("_coeff",)),
    ("paddle.nn.clip", "ClipGradByValue"): (clip.ClipGradByValue, ("max", "min")),
    ("paddle.nn.clip", "ClipGradByNorm"): (clip.ClipGradByNorm, ("clip_norm",)),
    ("paddle.nn.clip", "ClipGradByGlobalNorm"): (clip.ClipGradByGlobalNorm, ("clip_norm",)),
}


def ours_for(value: object) -> object:
    """Return our counterpart of one of Paddle's clips or regularizers, and all else as it is.

    A subclass has none, nor has a clip that is patched or that sums its norm across ranks.
    """
    found = _COUNTERPARTS.get((type(value).__module__, type(value).__name__))
    if found is None:
        return value
    attributes = vars(value)
    if "_dygraph_clip" in attributes or attributes.get("should_comm_on_shard_dim"):
        return value
    counterpart, names = found
    return counterpart(*(attributes[name] for name in names))


def attributes_in(namespaces: list[dict[str, Any]]) -> list[Attributes]:
    """Return what ParamAttr has set on some tensors, given the ``vars`` of each."""
    return [
        (
            own.get("need_clip", True),
            (penalty := own.get("regularizer")),
            penalty and getattr(penalty, "_coeff", None),
            (own.get("optimize_attr") or _EMPTY).get("learning_rate", 1.0),
        )
        for own in namespaces
    ]


def _checked(attributes: Attributes) -> Settings:
    need_clip, given, _, rate = attributes
    penalty = ours_for(given)
    if not isinstance(penalty, regularizer.Regularizer | None):
        raise TypeError(
            f"a parameter's regularizer must be L1Decay or L2Decay, not {_checks.shown(given)}"
        )
    rate = _checks.real("a parameter's learning_rate", rate, at_least=0)
    return Settings(bool(need_clip), penalty, rate)


def unpacked(gradient: Foreign) -> object:
    """Convert a gradient that is not dense, on which Paddle's DLPack table would crash."""
    if gradient.is_dense():
        return gradient
    if gradient.is_sparse():
        return gradient.to_dense()
    if not gradient.is_selected_rows():
        raise ValueError("a gradient has no memory of its own: it is sharded or freed")
    if not gradient.rows():  # clearing leaves it in place, but empty
        return None
    values = gradient._get_tensor_from_selected_rows()
    return SparseRows(np.array(gradient.rows(), np.int64), values)


class PaddleAdapter(FrameworkAdapter):
    """A parameter's own settings are attributes, which may be assigned at any time."""

    framework = "paddle"

    def __init__(self) -> None:
        super().__init__()
        #: The ``vars`` of each parameter.
        self._namespaces: list[dict[str, Any]] = []
        #: The values that `_settings` was made from.
        self._seen: list[Attributes] = []
        #: False where the caller puts those attributes in the arguments itself.
        self.reads_attributes = True

    def _is_parameter(self, tensor: Foreign) -> bool:
        return hasattr(tensor, "optimize_attr")

    @staticmethod
    def gpu_context(place: str) -> contextlib.AbstractContextManager[object]:
        stream = sys.modules["paddle"].device.current_stream(place).stream_base.cuda_stream
        exchange = lazy.module("_runtime.exchange")
        context: contextlib.AbstractContextManager[object] = exchange.in_order(int(stream), place)
        return context

    @staticmethod
    def mark_written(tensors: list[Foreign]) -> None:
        for tensor in tensors:
            tensor._bump_inplace_version()

    def extend(self, parameters: Sequence[object]) -> None:
        super().extend(parameters)
        self._namespaces += map(vars, parameters)
        self._seen += [_UNSET] * len(parameters)

    def replace(self, index: int, parameter: object) -> None:
        super().replace(index, parameter)
        self._namespaces[index] = vars(parameter)

    def _check_dense(self, chosen: Chosen) -> None:
        if not all(map(self._library.Tensor.is_dense, picked(self._tensors, chosen))):
            raise ValueError("a parameter has no memory of its own: it is sparse, sharded or freed")

    def arrays(self, chosen: Chosen = None) -> list[Array]:
        self._check_dense(chosen)
        return super().arrays(chosen)

    def settings(self, chosen: Chosen = None) -> list[Settings]:
        if not self.reads_attributes:
            return super().settings(chosen)
        seen = attributes_in(picked(self._namespaces, chosen))
        if seen != picked(self._seen, chosen):
            for index, values in zip(chosen or range(len(seen)), seen, strict=True):
                if values != self._seen[index]:
                    self._settings[index] = _checked(values)
                    self._seen[index] = values
        return super().settings(chosen)

    def gradients(self) -> list[object]:
        buffers = map(dict.get, self._namespaces, _MAIN_GRADS)  # `main_grad` of each, but sooner
        held = [
            None if p.stop_gradient and not bare else p.grad if g is None else g
            for (p, bare), g in zip(self._members, buffers, strict=True)
        ]
        return [g if g is None or g.is_dense() else unpacked(g) for g in held]

    def unfrozen(self, chosen: Chosen, gradients: Sequence[object]) -> list[object]:
        self._check_dense(chosen)  # one that has been freed would pass for frozen
        kind = self._library.Tensor
        return [unpacked(g) if type(g) is kind else g for g in super().unfrozen(chosen, gradients)]

    def clear(self, set_to_zero: bool) -> None:
        for tensor in self._tensors:
            tensor.clear_gradient(bool(set_to_zero))
            if set_to_zero:
                clear_main_grad(tensor)
            elif main_grad(tensor) is not None:
                tensor.main_grad = None  # Paddle's hook makes another
