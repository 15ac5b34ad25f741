"""Any sequence of good and bad calls leaves an optimizer where plain NumPy would be.

Gradients are small integers and the rate and momentum are halves, so float32 holds every value
exactly, and the comparison needs no tolerance.
"""

import copy
import math

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import oarlock as ol
from tests.optimizer.common import DTYPES, assert_identical
from tests.optimizer.test_properties import LAYOUTS

SHAPES = [(3, 2), (4,), (), (0, 3), (3, 0), (2, 3, 2), (1, 1), (130, 131)]
FORMS = [None, None, "own", "list", "broadcast", "read-only", "sparse", "sparse", *LAYOUTS]
FAULTS = ["shape", "complex", "row", "edited row", "width", "read-only", "stranger", "twice"]
COUNT = 3

positions = st.integers(0, COUNT - 1)
forms = st.tuples(st.sampled_from(FORMS), st.sampled_from([*DTYPES, np.int32, ">f4"]))
each_form = st.lists(forms, min_size=COUNT, max_size=COUNT)
kinds = st.tuples(
    st.sampled_from(SHAPES),
    st.sampled_from([ol.float64, ol.float32, ol.bfloat16]),
    st.sampled_from(list(LAYOUTS)),
)


class Model:
    """One parameter in a layer of its own, and what its values should be."""

    def __init__(self, shape, dtype, layout):
        self.layer = ol.nn.Layer()
        self.layer.weight = self.parameter = ol.Parameter(LAYOUTS[layout](np.ones(shape, dtype)))
        self.exact, self.velocity, self.steps = np.ones(shape), np.zeros(shape), 0

    def descend(self, gradient, rows):
        self.velocity[rows] = 0.5 * self.velocity[rows] + gradient[rows]
        self.exact[rows] -= 0.5 * self.velocity[rows]
        self.steps += 1


class Calls(RuleBasedStateMachine):
    @initialize(kinds=st.lists(kinds, min_size=COUNT, max_size=COUNT), lazy=st.booleans())
    def build(self, kinds, lazy):
        self.models, self.lazy = [Model(*kind) for kind in kinds], lazy
        self.random, self.optimizer = np.random.default_rng(0), self.new_optimizer()

    def new_optimizer(self):
        parameters = [model.parameter for model in self.models]
        return ol.optimizer.Momentum(0.5, 0.5, parameters, lazy_mode=self.lazy)

    def integers(self, shape):
        return np.array(self.random.integers(-2, 3, shape), np.float64)

    def gradient(self, model, form, dtype):
        """Return a gradient to pass, its dense values and the index of what it updates."""
        shape = model.exact.shape
        dense = self.integers(shape)
        if form == "sparse" and shape:
            count = self.random.integers(5) if shape[0] else 0
            rows = self.random.integers(max(shape[0], 1), size=count)
            values, dense = self.integers((count, *shape[1:])), np.zeros(shape)
            np.add.at(dense, rows, values)
            given = ol.SparseRows(rows.astype(np.int16), values.astype(dtype, order="F"))
            return given, dense, np.unique(rows) if self.lazy else ...
        if form == "own":  # the memory that the step writes, backwards
            given = np.asarray(model.parameter)
            given = np.flip(given) if shape else given
        elif form == "broadcast":
            given = np.broadcast_to(np.ones((), dtype), shape)
        elif form == "list" and dense.size:
            return dense.tolist(), dense, ...
        else:
            given = LAYOUTS.get(form, np.array)(dense.astype(dtype))
            given.flags.writeable = form != "read-only"
        return given, given.astype(np.float64), ...

    def drawn(self, forms):
        pairs = zip(self.models, forms, strict=True)
        return [(model, *self.gradient(model, *form)) for model, form in pairs if form[0]]

    @rule(forms=each_form, how=st.sampled_from(["apply", "step", "scaler"]))
    def step(self, forms, how):
        drawn = self.drawn(forms)
        if how == "apply":
            self.optimizer.apply_gradients((model.parameter, given) for model, given, *_ in drawn)
        else:
            for model, given, *_ in drawn:
                model.parameter.grad = given
            ol.amp.GradScaler(how == "scaler", init_loss_scaling=1).step(self.optimizer)
            self.optimizer.clear_grad()
        for model, _, dense, rows in drawn:
            model.descend(dense, rows)

    @rule(forms=each_form, at=positions)
    def overflow(self, forms, at):
        bad, before = self.models[at], self.optimizer.skipped_steps
        if bad.exact.size:
            for model, given, *_ in self.drawn(forms):
                model.parameter.grad = given
            bad.parameter.grad = np.full(bad.exact.shape, math.inf)
            ol.amp.GradScaler().step(self.optimizer)
            self.optimizer.clear_grad()
            assert self.optimizer.skipped_steps == before + 1

    @rule(forms=each_form, at=positions, fault=st.sampled_from(FAULTS))
    def refused_step(self, forms, at, fault):
        bad, shape = self.models[at], self.models[at].exact.shape
        pairs = [(m.parameter, given) for m, given, *_ in self.drawn(forms) if m is not bad]
        edited = ol.SparseRows([0], np.ones((1, *shape[1:])))
        edited.rows[0] = -1
        gradient = {
            "shape": np.ones((*shape, 1)),
            "complex": np.ones(shape, complex),
            "row": ol.SparseRows([shape[0] if shape else 0], edited.values),
            "edited row": edited,
            "width": ol.SparseRows([0], np.ones((1, *shape[1:], 2))),
        }.get(fault, np.ones(shape))
        pairs.append((np.ones(shape) if fault == "stranger" else bad.parameter, gradient))
        if fault == "twice":
            pairs.append((bad.parameter, np.ones(shape)))
        bad.parameter._data.flags.writeable = fault != "read-only"
        with pytest.raises((TypeError, ValueError)):
            self.optimizer.apply_gradients(pairs)
        bad.parameter._data.flags.writeable = True

    @rule(at=positions)
    def replace_storage(self, at):
        model = self.models[at]
        if model.parameter.dtype != ol.bfloat16:
            model.layer.to(dtype="float32" if model.parameter.dtype == ol.float64 else "float64")

    @rule(at=st.integers(1, COUNT - 1), before=each_form, after=each_form)
    def replace_idle_storage_between_steps(self, at, before, after):
        self.step([*before[:at], (None, None), *before[at + 1 :]], "apply")
        self.replace_storage(at)
        self.step(after, "apply")

    @rule(at=positions)
    def write_from_outside(self, at):
        model = self.models[at]
        before, new = model.parameter.numpy(), self.integers(model.exact.shape)
        model.parameter.set_value(new)
        if model.parameter.dtype == ol.bfloat16:  # a weight that is as it was keeps its master
            new = np.where(before == new, model.exact, new)
            self.optimizer.apply_gradients([(model.parameter, np.zeros(new.shape))])
            model.exact = new
            model.descend(np.zeros(new.shape), ...)
        else:
            model.exact = new

    @rule(how=st.sampled_from(["same", "new", "copy"]))
    def resume(self, how):
        if how == "copy":
            self.optimizer, self.models = copy.deepcopy((self.optimizer, self.models))
            return
        state = self.optimizer.state_dict()
        self.optimizer = self.new_optimizer() if how == "new" else self.optimizer
        self.optimizer.set_state_dict(state)
        assert self.optimizer.skipped_steps == state["skipped_steps"]
        for saved in state["state"].values():
            saved.get("velocity", np.zeros(1))[...] = 99  # it was copied

    @rule(at=positions, fault=st.sampled_from(["shape", "type", "key", "step", "missing"]))
    def refused_state(self, at, fault):
        shapes = [model.exact.shape for model in self.models]
        state = {str(i): {"step": 9, "velocity": np.ones(s)} for i, s in enumerate(shapes)}
        state[str(at)] = {
            "shape": {"step": 9, "velocity": np.ones((*shapes[at], 1))},
            "type": {"step": 9, "velocity": np.ones(shapes[at], int)},
            "key": {"step": 9, "moment": np.ones(shapes[at])},
            "step": {"step": -1, "velocity": np.ones(shapes[at])},
            "missing": {"step": 9},
        }[fault]
        with pytest.raises((TypeError, ValueError)):
            self.optimizer.set_state_dict({"learning_rate": 3.0, "state": state})

    @invariant()
    def agrees(self):
        states = self.optimizer.state_dict()["state"].values()
        for model, state in zip(self.models, states, strict=True):
            assert_identical(model.parameter.numpy(), model.exact.astype(model.parameter.dtype))
            assert state["step"] == model.steps
            assert np.all(state.get("velocity", 0) == model.velocity)


TestCalls = Calls.TestCase
TestCalls.settings = settings(
    derandomize=True, deadline=None, max_examples=100, stateful_step_count=8
)
