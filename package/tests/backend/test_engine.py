"""The code that the engine generates, the memory that it uses, and random strides."""

import re
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oarlock as ol
from oarlock._engine import passes
from oarlock._kernels.passes import cpu
from oarlock._runtime import overlap
from oarlock._runtime.cache import DiskCache
from tests.optimizer.common import assert_identical, each_optimizer, normal, train
from tests.processes import python


def generated(optimizer, weight):
    optimizer.apply_gradients([(weight, np.ones_like(weight))])
    variant = optimizer._stepper._executor._bindings[0].variant
    # The cache holds only machine code, so compile anew.
    with mock.patch.object(DiskCache, "load_overload", return_value=None):
        return cpu.kernel_of.__wrapped__(passes.update_pass(variant)).inspect_llvm()


@each_optimizer
@pytest.mark.parametrize("lean", [False, True])
def test_every_rule_is_vectorised_and_has_no_float64(cls, lean):
    weight = np.ones(8, ol.bfloat16 if lean else ol.float32)
    options = {"multi_precision": False, "use_lowprecision_moment": True} if lean else {}
    code = generated(cls(0.1, parameters=[weight], **options), weight)
    assert re.search(r"f(add|sub) <(vscale x )?\d+ x float>", code)
    assert not re.search(r"f(add|sub|mul|div|pext) .*double", code)


@pytest.mark.parametrize("dtype", [ol.float16, ol.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{"ema_decay": 0.9}, {"master_bits": 24, "moment_bits": 8}])
def test_compact_state_is_vectorised_and_has_no_wide_integers(dtype, options):
    weight = np.ones(8, dtype)
    code = generated(ol.optimizer.AdamW(parameters=[weight], **options), weight)
    assert re.search(r"fadd <(vscale x )?\d+ x float>", code)
    assert not re.search(r"(shl|shr|mul|and) [a-z ]*<\d+ x i64>", code)


def test_a_float64_literal_in_a_rule_would_be_noticed():
    class Careless(ol.optimizer.Optimizer):
        @staticmethod
        def rule(param, grad, state, coefficients):
            return param - 0.1 * grad, state

    weight = np.ones(8, np.float32)
    assert re.search(r"fpext .*double", generated(Careless(0.1, [weight]), weight))


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_step_allocates_nothing_that_grows_with_the_model(order):
    weight, gradient = np.ones((1000, 1000), np.float32), np.ones((1000, 1000), np.float16, order)
    optimizer = ol.optimizer.AdamW(parameters=[weight], grad_clip=ol.nn.ClipGradByGlobalNorm(1))
    optimizer.apply_gradients([(weight, gradient)])
    tracemalloc.start()
    optimizer.apply_gradients([(weight, gradient)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000


def test_importing_loads_no_compiler_and_no_framework():
    program = "import sys, oarlock; print(*sys.modules)"
    assert not {"numba", "cupy", "torch", "paddle"} & set(python("-c", program).split())


def views(shape):
    """Draw a function that takes a view of the given shape from a block three times as long."""
    steps = st.tuples(*[st.sampled_from([-2, -1, 1, 2, 3])] * len(shape))
    starts = st.tuples(*[st.integers(0, size) for size in shape])

    def taking(axes, steps, starts):
        def take(block):
            view = block.transpose(axes)[tuple(slice(None, None, step) for step in steps)]
            return view[tuple(slice(at, at + n) for at, n in zip(starts, shape, strict=True))]

        return take

    return st.builds(taking, st.permutations(range(len(shape))), steps, starts)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data(), st.lists(st.integers(1, 3), min_size=1, max_size=3))
def test_any_views_of_one_block_step_as_their_copies_do_or_are_refused(data, shape):
    [block] = normal([(18,) * len(shape)], 0)
    first, second, gradient = (data.draw(views(shape)) for _ in range(3))
    weights, expected = [first(block), second(block)], block.copy()
    shared = np.shares_memory(*weights)
    assert (overlap.among(weights) is not None) == shared
    if shared:
        return
    copies = [weight.copy() for weight in weights]
    for targets, given_gradient in (copies, gradient(block).copy()), (weights, gradient(block)):
        optimizer = ol.optimizer.Adam(0.1, parameters=targets)
        optimizer.apply_gradients((target, given_gradient) for target in targets)
        train(optimizer, targets, [1])
    first(expected)[...], second(expected)[...] = copies
    assert_identical(block, expected)
