"""8-bit moments, compact masters and the average are the CPU's on a GPU, bit for bit."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer import Adam, Lamb, Muon, Optimizer, Reduction, Slot
from tests.gpu.pairs import Pair, each_home, fetch
from tests.optimizer.common import assert_identical, normal

#: Whole blocks and a part of one, and less than a block.
SHAPES = [(530,), (3, 2)]


def kept(param, grad, state, coefficients):
    return state.mean


class Exact(Optimizer):
    """Every product in it is exact, so a fused multiply-add changes nothing."""

    slots = (Slot("mean"), Slot("size"))

    @staticmethod
    def rule(param, grad, state, coefficients):
        mean = coefficients[0] * state.mean + grad
        return param - coefficients[0] * mean, (mean, state.size + abs(grad))


class Broadcasting(Exact):
    stages = (
        Reduction("row", kept, per="row", by="max"),
        Reduction("column", kept, per="column", by="max"),
    )

    @staticmethod
    def rule(param, grad, state, coefficients):
        return param - coefficients[0] * state.row, (state.mean + grad, abs(state.column))


def assert_same_bits(pair):
    assert_identical([fetch(weight) for weight in pair.device], pair.host)
    assert_identical(pair.gpu.state_dict(), pair.cpu.state_dict())


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (ol.float32, {"moment_bits": 8, "ema_decay": 0.5}),
        (ol.float64, {"moment_bits": 8}),
        (ol.bfloat16, {"moment_bits": 8, "master_bits": 24}),
        (ol.float16, {"master_bits": 24}),
        (ol.float16, {}),
        (ol.bfloat16, {"ema_decay": 0.5}),
    ],
)
@each_home
def test_every_form_of_state_is_the_cpus(dtype, options, offload):
    assert_same_bits(Pair(Exact, dtype, SHAPES, offload=offload, **options).train())


@each_home
def test_so_is_that_of_a_rule_with_values_for_rows_and_columns(offload):
    assert_same_bits(Pair(Broadcasting, shapes=[(3, 100)], moment_bits=8, offload=offload).train())


@pytest.mark.parametrize("width", [5, 272])
@each_home
def test_so_is_that_of_lazy_rows(width, offload):
    pair = Pair(Exact, shapes=[(3, width)], moment_bits=8, lazy_mode=True, offload=offload)
    pair.train([0]).step([ol.SparseRows([0, 2], *normal([(2, width)], 1))])
    assert_same_bits(pair)


@pytest.mark.parametrize("lazy_mode", [False, True])
def test_offload_cuts_a_tensor_only_between_blocks(lazy_mode, monkeypatch):
    from oarlock._engine import offload_windows

    monkeypatch.setattr(offload_windows, "WINDOW", 6000)
    monkeypatch.setattr(offload_windows, "PIECE", 300)
    options = {"moment_bits": 8, "lazy_mode": lazy_mode, "offload": True}
    assert_same_bits(Pair(Exact, shapes=[(7,), (5, 300), (600,)], **options).train())


@each_home
def test_an_element_that_is_not_finite_is_left_alone_in_a_whole_block(offload):
    pair = Pair(Exact, shapes=[(260,)], moment_bits=8, offload=offload).train([0])
    (gradient,) = normal([260], 1)
    gradient[[9, 258]] = np.inf, np.nan
    with pytest.warns(RuntimeWarning, match="not finite") as caught:  # noqa: PT031
        pair.step([gradient])
        assert_same_bits(pair)
    assert len(caught) == 2


@pytest.mark.parametrize("cls", [Adam, Lamb, Muon])
def test_our_rules_read_codes_in_every_kind_of_pass(cls):
    pair = Pair(cls, shapes=[(2, 136)], moment_bits=8)
    start = pair.host[0].copy()
    pair.train()
    # A last bit of difference can tip a rare code.
    differences = abs(fetch(pair.device[0]) - pair.host[0]) / abs(pair.host[0] - start).max()
    assert np.quantile(differences, 0.98) < 1e-3
    assert differences.max() < 0.2
