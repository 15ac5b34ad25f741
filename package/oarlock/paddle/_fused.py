"""Paddle's step, taken by the engine: in one pass, or else through the methods of a subclass."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import paddle

from oarlock.optimizer._machinery.fronts import ParamGroup, members
from oarlock.optimizer._machinery.nests import Pairs
from oarlock.paddle._front import eagerly
from oarlock.paddle._groups import listed
from oarlock.paddle._records import gradient_of
from oarlock.paddle._state import Stateful


class FusedFront(Stateful):
    """The base of every class but LBFGS."""

    #: The tensor that `_global_learning_rate` has given out, and the value that it was given.
    _rate_tensor: "tuple[paddle.Tensor, float] | None" = None

    @property
    def skipped_steps(self) -> int:
        """The number of steps that a clip by norm or a scaler skipped for a NaN or Inf gradient."""
        return self._core.skipped_steps

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the averaged weights in the parameters for a ``with`` block, to evaluate or export.

        It is :meth:`oarlock.optimizer.Optimizer.averaged`, and needs ``ema_decay``.
        """
        with contextlib.ExitStack() as block:
            with self._core._stepper.lock:
                self._follow()
                self._take_edits()
                block.enter_context(self._core.averaged())
            yield

    @eagerly
    def step(self) -> None:
        is_overridden = type(self)._apply_optimize is not FusedFront._apply_optimize
        if not (is_overridden or "_apply_optimize" in vars(self)):
            self._optimize(None)
        elif not self._is_grouped():
            self._apply_optimize(loss=None, startup_program=None, params_grads=self._held_pairs())
        else:
            held = {id(pair[0]): pair for pair in self._held_pairs()}
            for group in self._follow_groups():
                pairs = [held[at] for at in map(id, group["params"]) if at in held]
                given = group | {"params": pairs}
                self._apply_optimize(loss=None, startup_program=None, params_grads=given)

    def _resolved(self, parameters: Iterable[Any]) -> list[paddle.Tensor]:
        """Return the tensors for a list of them, of their names or of groups."""
        by_name = {each.name: each for each in members(self._all_groups())}
        found = []
        for item in parameters:
            if isinstance(item, str) and item not in by_name:
                raise ValueError(f"the optimizer has no parameter named {item!r}")
            item = item["params"] if isinstance(item, Mapping) else item
            found += listed(by_name[item] if isinstance(item, str) else item)
        return found

    @eagerly
    def backward(
        self,
        loss: paddle.Tensor,
        startup_program: object = None,
        parameters: Iterable[Any] | None = None,
        no_grad_set: Iterable[Any] | None = None,
        callbacks: object = None,
    ) -> Pairs:
        if callbacks:
            raise ValueError("callbacks are for static programs; use Tensor.register_hook")
        if parameters:
            chosen = {id(each): each for each in self._resolved(parameters)}.values()
            pairs = [(each, grad) for each in chosen if (grad := gradient_of(each)) is not None]
        else:
            pairs = self._held_pairs()
        if not no_grad_set:
            return pairs
        left_out = set(map(id, self._resolved(no_grad_set)))
        return [pair for pair in pairs if id(pair[0]) not in left_out]

    @eagerly
    def minimize(
        self,
        loss: paddle.Tensor,
        startup_program: object = None,
        parameters: Iterable[Any] | None = None,
        no_grad_set: Iterable[Any] | None = None,
    ) -> tuple[list[object], Pairs]:
        if not isinstance(loss, paddle.Tensor):
            raise TypeError(f"loss must be a Tensor, not {type(loss).__name__}")
        pairs = self.backward(loss, startup_program, parameters, no_grad_set)
        if not (pairs or self._held_pairs() or any(r.state.step for r in self._records.all)):
            raise RuntimeError("no parameter has a gradient; call loss.backward() before minimize")
        operations = self._apply_optimize(loss, startup_program=startup_program, params_grads=pairs)
        return operations, pairs

    @eagerly
    def apply_gradients(self, params_grads: Iterable[tuple[Any, Any]]) -> list[object]:
        pairs = list(params_grads)
        if not pairs and isinstance(params_grads, Iterator):
            raise ValueError("params_grads is an empty iterator; if it was used up, make it anew")
        self._optimize(pairs)
        return []

    @eagerly
    def _apply_optimize(
        self,
        loss: object,
        startup_program: object,
        params_grads: Pairs | ParamGroup,
        param_group_idx: int = 0,
    ) -> list[object]:
        if isinstance(params_grads, Mapping):
            self._optimize(list(params_grads.get("params", ())), params_grads)
        else:
            self._optimize(list(params_grads))
        return []

    def _include(self, parameters: Iterable[paddle.Tensor]) -> None:
        """Take on any parameters that are in no group, which Paddle steps when it is given them."""
        index_of = self._core._stepper.index_of
        self._outsiders += listed(each for each in parameters if index_of(each) is None)

    def _found_inf(self) -> bool:
        """Say whether a scaler has asked for this step to be skipped, in the way that it reads."""
        found = self._get_auxiliary_var("found_inf")
        if isinstance(found, paddle.Tensor):
            found = bool(found)
            self._set_auxiliary_var("found_inf", found)
        return bool(found)

    def _optimize(self, pairs: Pairs | None, keys: ParamGroup | None = None) -> None:
        """Take a step with some pairs, by default all, which may come with their group's keys."""
        with self._core._stepper.lock:
            self._core._stepper.check_not_averaging("a step")
            if pairs is not None:
                pairs = [pair for pair in pairs if pair[1] is not None]
                self._include(parameter for parameter, _ in pairs)
            elif self._outsiders:
                pairs = self._held_pairs()
            self._follow(self._held_pairs if pairs is None else pairs.copy)
            rate = self._rate_of_step()
            self._take_edits()
            if self._found_inf():
                self._core._stepper.count_skip()
                return
            try:
                self._update(pairs, keys, rate)
            finally:
                self._lender.refresh()

    def _update(self, pairs: Pairs | None, keys: ParamGroup | None, rate: float) -> None:
        has_other_keys = pairs and keys and self._differs_from_its_group(pairs, keys)
        if self._is_unfused or has_other_keys:
            self._step_unfused(self._held_pairs() if pairs is None else pairs, keys)
        elif self._records.all:
            if self._calls_clips:
                pairs = self._clipped(self._held_pairs() if pairs is None else pairs, None)
            self._core._rate = rate
            self._core._update(pairs)

    def _group_of(self, parameter: paddle.Tensor) -> ParamGroup:
        index = self._core._stepper.find("a tensor in params_grads", parameter)
        return self._followed_groups[self._records.numbers[index]]

    def _differs_from_its_group(self, pairs: Pairs, keys: ParamGroup) -> bool:
        groups = {id(group): group for group in (self._group_of(each) for each, _ in pairs)}
        return any(
            value is not group.get(key)
            for group in groups.values()
            for key, value in keys.items()
            if key != "params"
        )

    def _clipped(self, pairs: Pairs, keys: ParamGroup | None) -> Pairs:
        """Call each clip once, on all the pairs that it is for."""
        clips: dict[int, tuple[Any, Pairs]] = {}
        for pair in pairs:
            clip = self._clip_of(keys or self._group_of(pair[0]))
            clips.setdefault(id(clip), (clip, []))[1].append(pair)
        with paddle.no_grad():
            parts = [own if clip is None else clip(own) for clip, own in clips.values()]
        return [(parameter, gradient) for part in parts for parameter, gradient in part]

    def _step_unfused(self, pairs: Pairs, keys: ParamGroup | None) -> None:
        """Go through Paddle's methods, with the arguments that its own step would give them."""
        groups: dict[int, ParamGroup] = {}
        for pair in self._clipped(pairs, keys):
            group = keys or self._group_of(pair[0])
            if id(group) not in groups:
                groups[id(group)] = {**group, "params": []}
            groups[id(group)]["params"].append(pair)
        for number, group in enumerate(groups.values()):
            with paddle.no_grad(), self._options_kept():
                own = self.append_regularization_ops(group["params"], self.regularization)
                given = group | {"params": own} if len(group) > 1 else own
                self._create_optimization_pass(given, param_group_idx=number)
        self._lender.take_edits()

    @contextlib.contextmanager
    def _options_kept(self) -> Iterator[None]:
        """Undo `_update_param_group`, which overwrites the optimizer's options with a group's."""
        before = self._defaults
        try:
            yield
        finally:
            if self._is_grouped():
                for key in self._default_dict.keys() & before.keys():
                    setattr(self, self._attribute_names[key], before[key])

    def _index_for(self, parameter: paddle.Tensor) -> int:
        if self._core._stepper.index_of(parameter) is None:
            self._include([parameter])
            self._follow()
        return self._core._stepper.find("the tensor", parameter)

    def _create_accumulators(self, block: object, parameters: Any) -> None:
        group = parameters if isinstance(parameters, Mapping) else None
        for parameter in parameters["params"] if group else parameters:
            index = self._index_for(parameter)
            if not self._records.all[index].state.step:
                self._follow_alone(index, group)  # type: ignore[arg-type]
                self._core.state_of(parameter)["step"] = 0  # which makes the arrays

    def _append_optimize_op(self, block: object, param_and_grad: Any) -> None:
        group = param_and_grad if isinstance(param_and_grad, dict) else None
        pair = self._update_param_group(group) if group else param_and_grad
        parameter, gradient = pair
        with self._core._stepper.lock:
            index = self._index_for(parameter)
            record = self._records.all[index]
            self._follow_alone(index, group)
            self._lender.take_edits(record)
            self._core.set_lr(self._rate_of_pair(pair))
            self._core._update([(parameter, gradient)])
            self._lender.refresh(record)

    def _finish_update(self, block: object, parameters_and_grads: object) -> None:
        pass

    def _rate_of_pair(self, pair: tuple[Any, Any]) -> float:
        return float(self._create_param_lr(pair))

    def _rate_of_step(self) -> float:
        """Return the rate, which a program may have written into `_global_learning_rate`."""
        if self._rate_tensor is not None:
            self._global_learning_rate()
        return self.get_lr()

    def _create_global_learning_rate(self) -> None:
        pass

    def _global_learning_rate(self, program: object = None) -> paddle.Tensor:
        if self._rate_tensor is None:
            dtype = paddle.float64 if self._dtype == paddle.float64 else paddle.float32
            self._rate_tensor = paddle.zeros([], dtype), 0.0
        tensor, given = self._rate_tensor
        if (found := tensor.item()) != given:
            self._rate_tensor = tensor, found
            self.set_lr(found)
        tensor.fill_(self.get_lr())
        self._rate_tensor = tensor, tensor.item()
        return tensor
