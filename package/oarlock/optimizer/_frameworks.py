"""The holders of PyTorch's and Paddle's tensors. Neither framework is ever imported here."""

import contextlib
import functools
import reprlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from oarlock import _engine as engine
from oarlock import regularizer
from oarlock._runtime import devices, lazy, pool
from oarlock.optimizer._declarations import non_negative
from oarlock.tensor import SparseRows
from oarlock.tensor._tensor import Settings

#: Below this many elements a step uses one thread, so asking for torch's would waste time.
_LARGE = 2**16
_NO_ATTRIBUTES: dict[str, Any] = {}
_PLAIN: Settings = (True, None, 1.0)


def framework_of(value: Any) -> str | None:
    """Return ``"torch"`` or ``"paddle"`` for one of their tensors."""
    for name in HOLDERS:
        if name in sys.modules and isinstance(value, getattr(sys.modules[name], "Tensor", ())):
            return name
    return None


def unpacked(gradient: Any) -> Any:
    """Return a framework's sparse gradient as `SparseRows` or dense, and any other as it is."""
    framework = framework_of(gradient)
    if framework == "paddle" and not gradient.is_dense():
        return _unusual(gradient)
    if framework != "torch":
        return gradient
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        return SparseRows(gradient._indices()[0], gradient._values())
    return gradient.to_dense().resolve_neg()


class FrameworkHolder:
    """What the two share. The methods are those of `Holder`."""

    _name: str
    shield: Any = None
    holds_gradients = True

    def __init__(self, parameters: list[Any]) -> None:
        for parameter in parameters:
            if framework_of(parameter) != self._name:
                raise TypeError(
                    f"parameters mixes {self._name} tensors with {reprlib.repr(parameter)}; "
                    "give each kind its own optimizer"
                )
            if not parameter.is_leaf:
                raise ValueError(
                    "a tensor among the parameters was computed from others, so it gets no "
                    "gradient; pass the model's own parameters, or detach it"
                )
        self._library = library = sys.modules[self._name]
        self._tensors = parameters
        # A plain tensor that never took gradients is like a bare array: it cannot be frozen.
        self._rows = [(p, not (p.requires_grad or self._is_parameter(p))) for p in parameters]
        exchange = lazy.module("_runtime.exchange")
        self._views = exchange.Views(library.Tensor, len(parameters))
        self._windows = exchange.Windows(library.Tensor, len(parameters))
        self._settings = [_PLAIN] * len(parameters)
        self._place = "cpu"

    def _is_parameter(self, tensor: Any) -> bool:
        raise NotImplementedError

    @staticmethod
    def gpu_context(place: str) -> Any:
        """Return a context whose work on a GPU is in order with that of the framework."""
        raise NotImplementedError

    def _team(self) -> int:
        return 0

    def arrays(self) -> list[Any]:
        arrays: list[Any] = self._views.of(self._tensors)
        return arrays

    def settings(self) -> list[Settings]:
        return self._settings

    def unfrozen(self, gradients: list[Any]) -> list[Any]:
        pairs = zip(self._rows, gradients, strict=True)
        return [gradient if p.requires_grad or bare else None for (p, bare), gradient in pairs]

    def watch(self, arrays: list[Any]) -> None:
        self._place = devices.place_of(arrays[0])

    def run(self, plan: engine.Plan, arrays: list[Any], gradients: list[Any], *rest: Any) -> Any:
        if self._place == "cpu":
            plan.team = self._team()
            return plan.step(arrays, self._windows.of(gradients), *rest)
        with self.in_order():
            return plan.step(arrays, self._windows.of(gradients), *rest)

    def in_order(self) -> Any:
        return contextlib.nullcontext() if self._place == "cpu" else self.gpu_context(self._place)

    @staticmethod
    def mark_written(tensors: list[Any]) -> None:
        """Tell the framework's autograd that these tensors have changed."""
        raise NotImplementedError

    def written(self, gradients: list[Any]) -> None:
        pairs = zip(self._tensors, gradients, strict=True)
        self.mark_written([p for p, gradient in pairs if gradient is not None])


def _main_grad(parameter: Any) -> Any:
    """Return the float32 buffer in which mixed-precision trainers gather a gradient, if any."""
    return getattr(parameter, "__dict__", _NO_ATTRIBUTES).get("main_grad")


def _clear_main_grad(parameter: Any) -> None:
    if (buffer := _main_grad(parameter)) is not None:
        buffer.zero_()  # its trainer keeps adding to it


def _call(function: Any, *arguments: Any) -> Any:
    return function(*arguments)


class TorchHolder(FrameworkHolder):
    """PyTorch's tensors."""

    _name = "torch"

    def __init__(self, parameters: list[Any]) -> None:
        super().__init__(parameters)
        self._openmp = lazy.module("_runtime.openmp")
        self._untraced = self._library._disable_dynamo(_call)
        self._large = sum(parameter.numel() for parameter in parameters) >= _LARGE

    def shield(self, step: Any) -> Any:
        # torch.compile would rewrite our NumPy calls. Keeping it out imports it, which is slow.
        return functools.partial(self._untraced, step) if "torch._dynamo" in sys.modules else step

    def _team(self) -> int:
        if not (self._large and 1 < self._library.get_num_threads() <= pool.get_num_threads()):
            return 0
        return int(self._openmp.team_of(self._library._C.__file__))

    def _is_parameter(self, tensor: Any) -> bool:
        return isinstance(tensor, self._library.nn.Parameter)

    @staticmethod
    @contextlib.contextmanager
    def gpu_context(place: str) -> Iterator[None]:
        # Memory comes from torch too, which can then count it, and reuse what a step lets go.
        torch, exchange, device = (
            sys.modules["torch"],
            lazy.module("_runtime.exchange"),
            int(place[4:]),
        )
        allocate = functools.partial(torch.empty, dtype=torch.uint8, device=device)
        stream = torch.cuda.current_stream(device).cuda_stream
        with exchange.in_order(stream, place), exchange.allocating(allocate):
            yield

    def gradients(self) -> list[Any]:
        # DLPack drops the flag with which torch negates a view, such as z.conj().imag.
        return [
            (_main_grad(p) if (g := p.grad) is None else g.resolve_neg() if g.is_neg() else g)
            if p.requires_grad or bare
            else None
            for p, bare in self._rows
        ]

    def unfrozen(self, gradients: list[Any]) -> list[Any]:
        kind, given = self._library.Tensor, super().unfrozen(gradients)
        return [g.resolve_neg() if type(g) is kind and g.is_neg() else g for g in given]

    def clear(self, set_to_zero: bool) -> None:
        for tensor in self._tensors:
            _clear_main_grad(tensor)
            if not set_to_zero:
                tensor.grad = None
            elif tensor.grad is not None:  # zeroed in place: it may be a view of a DDP bucket
                gradient = tensor.grad
                (gradient.detach_() if gradient.grad_fn else gradient).requires_grad_(False).zero_()

    @staticmethod
    def mark_written(tensors: list[Any]) -> None:
        sys.modules["torch"].autograd.graph.increment_version(tensors)


def _penalty(given: Any) -> regularizer.Regularizer | None:
    if given is None or isinstance(given, regularizer.Regularizer):
        return given
    for kind in (regularizer.L1Decay, regularizer.L2Decay):
        if type(given) is getattr(sys.modules["paddle"].regularizer, kind.__name__):
            return kind(given._coeff)
    raise TypeError(f"a parameter's regularizer must be L1Decay or L2Decay, not {given!r}")


def _unusual(gradient: Any) -> Any:
    """Convert a gradient that is not dense, on which Paddle's DLPack table would crash."""
    if gradient.is_sparse():
        return gradient.to_dense()
    if not gradient.is_selected_rows():
        raise ValueError("a gradient has no memory of its own: it is sharded or freed")
    if not gradient.rows():  # clearing leaves it in place, but empty
        return None
    values = gradient._get_tensor_from_selected_rows()
    return SparseRows(np.array(gradient.rows(), np.int64), values)


class PaddleHolder(FrameworkHolder):
    """Paddle's tensors."""

    _name = "paddle"

    def __init__(self, parameters: list[Any]) -> None:
        super().__init__(parameters)
        self._attributes = [vars(p) if self._is_parameter(p) else None for p in parameters]
        self._seen: list[Any] = []

    def _is_parameter(self, tensor: Any) -> bool:
        return hasattr(tensor, "optimize_attr")

    @staticmethod
    def gpu_context(place: str) -> Any:
        stream = sys.modules["paddle"].device.current_stream(place).stream_base.cuda_stream
        return lazy.module("_runtime.exchange").in_order(int(stream), place)

    def settings(self) -> list[Settings]:
        seen = [
            (own["need_clip"], own["regularizer"], own["optimize_attr"].get("learning_rate", 1.0))
            if own
            else _PLAIN
            for own in self._attributes
        ]
        if seen != self._seen:
            self._settings = [
                (bool(clip), _penalty(penalty), non_negative("a parameter's learning_rate", rate))
                for clip, penalty, rate in seen
            ]
            self._seen = seen
        return self._settings

    def gradients(self) -> list[Any]:
        held = [
            None if p.stop_gradient and not bare else p.grad if (g := _main_grad(p)) is None else g
            for p, bare in self._rows
        ]
        return [g if g is None or g.is_dense() else _unusual(g) for g in held]

    def unfrozen(self, gradients: list[Any]) -> list[Any]:
        kind, given = self._library.Tensor, super().unfrozen(gradients)
        return [_unusual(g) if type(g) is kind and not g.is_dense() else g for g in given]

    def arrays(self) -> list[Any]:
        if not all(map(self._library.Tensor.is_dense, self._tensors)):
            raise ValueError("a parameter has no memory of its own: it is sparse, sharded or freed")
        return super().arrays()

    def clear(self, set_to_zero: bool) -> None:
        for tensor in self._tensors:
            tensor.clear_gradient(bool(set_to_zero))
            if set_to_zero:
                _clear_main_grad(tensor)
            elif _main_grad(tensor) is not None:
                tensor.main_grad = None  # Paddle's hook makes another

    @staticmethod
    def mark_written(tensors: list[Any]) -> None:
        for tensor in tensors:
            tensor._bump_inplace_version()


HOLDERS: dict[str, type[TorchHolder | PaddleHolder]] = {
    "torch": TorchHolder,
    "paddle": PaddleHolder,
}
