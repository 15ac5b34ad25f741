"""The adapter of Paddle's tensors."""

import contextlib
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
from oarlock.tensor import SparseRows
from oarlock.tensor._tensor import DEFAULT_SETTINGS, Settings


def _penalty(given: Any) -> regularizer.Regularizer | None:
    if given is None or isinstance(given, regularizer.Regularizer):
        return given
    for kind in (regularizer.L1Decay, regularizer.L2Decay):
        if type(given) is getattr(sys.modules["paddle"].regularizer, kind.__name__):
            return kind(given._coeff)
    raise TypeError(f"a parameter's regularizer must be L1Decay or L2Decay, not {given!r}")


def _checked(need_clip: object, penalty: object, rate: object) -> Settings:
    factor = _checks.real("a parameter's learning_rate", rate, at_least=0)
    return bool(need_clip), _penalty(penalty), factor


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
        #: The ``vars`` of each parameter, or None for a plain tensor.
        self._attributes: list[dict[str, Any] | None] = []
        #: The values that `_settings` was made from.
        self._seen: list[tuple[object, object, object]] = []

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
        self._attributes += [vars(p) if self._is_parameter(p) else None for p in parameters]
        self._seen += [DEFAULT_SETTINGS] * len(parameters)

    def replace(self, index: int, parameter: object) -> None:
        super().replace(index, parameter)
        self._attributes[index] = vars(parameter) if self._is_parameter(parameter) else None

    def _check_dense(self, chosen: Chosen) -> None:
        if not all(map(self._library.Tensor.is_dense, picked(self._tensors, chosen))):
            raise ValueError("a parameter has no memory of its own: it is sparse, sharded or freed")

    def arrays(self, chosen: Chosen = None) -> list[Array]:
        self._check_dense(chosen)
        return super().arrays(chosen)

    def settings(self, chosen: Chosen = None) -> list[Settings]:
        seen = [
            (own["need_clip"], own["regularizer"], own["optimize_attr"].get("learning_rate", 1.0))
            if own
            else DEFAULT_SETTINGS
            for own in picked(self._attributes, chosen)
        ]
        if seen != picked(self._seen, chosen):
            for index, values in zip(chosen or range(len(seen)), seen, strict=True):
                if values != self._seen[index]:
                    self._settings[index] = _checked(*values)
                    self._seen[index] = values
        return super().settings(chosen)

    def gradients(self) -> list[object]:
        held = [
            None if p.stop_gradient and not bare else p.grad if (g := main_grad(p)) is None else g
            for p, bare in self._members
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
