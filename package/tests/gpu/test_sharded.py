"""Sharded parameters on every executor, against the whole ones on the CPU."""

import threading
import types
import warnings

import numpy as np
import pytest

import oarlock as ol
from oarlock._adapters import Adapter
from oarlock.optimizer import AdamW, Lamb, Muon
from tests.gpu.pairs import assert_near, fetch, put
from tests.gpu.threaded_ranks import Grid
from tests.optimizer.common import assert_identical, gradients_for, normal
from tests.optimizer.staged import STAGED, Covering, Cumulative, Distance, Factored, RowAdagrad

CLIP = ol.nn.ClipGradByGlobalNorm(1.0)
#: Each parameter's shape, and the axis that each dimension of the grid cuts.
CUTS = [((5, 3), [0]), ((1, 4), [0]), ((2, 3), [1]), ((3,), [0]), ((2, 2), [None])]
each_executor = pytest.mark.parametrize("home", ["host", "resident", "offloaded"])
rank = threading.local()


@pytest.fixture(autouse=True)
def _bare_arrays_as_shards(monkeypatch):
    rank.shards = []
    monkeypatch.setattr(Adapter, "shard_of", lambda _, at: rank.shards[at] if rank.shards else None)


class WholeMuon(Muon):
    """Is shown the shape of the whole, as a DTensor would show it."""

    def settings_for(self, parameter, settings):
        shape = rank.whole_shapes[id(parameter)] if rank.shards else parameter.shape
        whole = types.SimpleNamespace(shape=shape, dtype=parameter.dtype)
        return super().settings_for(whole, settings)


def part(whole, shard, like=None):
    """Return a rank's part of a tensor. State ``like`` its own is whole along a reduced axis."""
    for split in shard.splits if shard and whole.ndim else ():
        if like is None or like.shape[split.axis] != whole.shape[split.axis]:
            run = range(split.start, split.start + split.sizes[split.own])
            whole = whole.take(np.array(run, int), split.axis)
    return whole.copy()


class Run:
    """The same steps on a grid of ranks, and on the whole parameters."""

    def __init__(self, cls, home, cuts=CUTS, grid=(2,), dtype=ol.float64, **options):
        self.cls, self.cuts, self.options = cls, cuts, options
        self.grid = Grid(*grid)
        self.move = np.array if home == "host" else put
        self.offload = home == "offloaded"
        self.start = normal([shape for shape, _ in cuts], 0, dtype)
        self.steps = [gradients_for(self.start, step) for step in range(2)]

    def _trained(self, move, **options):
        shards = rank.shards or [None] * len(self.start)
        weights = list(map(move, map(part, self.start, shards)))
        rank.whole_shapes = {
            id(w): whole.shape for w, whole in zip(weights, self.start, strict=True)
        }
        optimizer = self.cls(0.125, parameters=weights, **self.options, **options)
        for gradients in self.steps:
            own = map(move, map(part, gradients, shards))
            optimizer.apply_gradients(zip(weights, own, strict=True))
        return list(map(fetch, weights)), optimizer.state_dict(), shards

    def _on_rank(self):
        rank.shards = [self.grid.shard(*cut) for cut in self.cuts]
        return self._trained(self.move, offload=self.offload)

    def assert_agree(self, assert_same=assert_near):
        """Compare the weights and the state, and return each rank's state dict."""
        ranks = self.grid.run(self._on_rank)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            weights, expected, _ = self._trained(np.array)
        for own_weights, found, shards in ranks:
            assert found["skipped_steps"] == expected["skipped_steps"]
            for index, shard in enumerate(shards):
                assert_same(own_weights[index], part(weights[index], shard))
                state, whole = (each["state"].get(str(index), {}) for each in (found, expected))
                assert (state.keys(), state.get("step")) == (whole.keys(), whole.get("step"))
                for name in whole.keys() - {"step"}:
                    assert_same(state[name], part(whole[name], shard, like=state[name]))
            for name, value in expected.get("common", {}).items():
                assert_same(found["common"][name], value)
        return [found for _, found, _ in ranks]


@pytest.mark.parametrize("cls", [*STAGED, Lamb], ids=lambda cls: cls.__name__)
@each_executor
def test_every_kind_of_stage_gives_the_result_of_the_whole(cls, home):
    Run(cls, home, grad_clip=CLIP).assert_agree()


@each_executor
def test_muon_orthogonalizes_whole_matrices(home):
    cuts = [*CUTS, ((5, 3), [0])]
    Run(WholeMuon, home, cuts, ns_steps=1, ns_dtype="float64").assert_agree()


@each_executor
def test_each_gradient_is_clipped_by_its_whole_norm(home):
    Run(ol.optimizer.SGD, home, grad_clip=ol.nn.ClipGradByNorm(0.5)).assert_agree()


@pytest.mark.parametrize("cls", STAGED, ids=lambda cls: cls.__name__)
def test_a_grid_may_cut_two_axes_or_one_twice(cls):
    cuts = [((5, 3), [0, 1]), ((3, 2), [0, 0]), ((2, 1, 3), [2, 1]), ((3, 2, 2), [None, 0])]
    cuts += [((600, 2), [0, None]), ((2, 600), [None, 1]), ((0, 2), [0, 1]), ((), [None, None])]
    Run(cls, "host", cuts, grid=(2, 2), grad_clip=CLIP).assert_agree()


@pytest.mark.parametrize("cls", [AdamW, Factored])
@each_executor
def test_a_gradient_that_is_not_finite_on_one_rank_skips_the_step_on_all(cls, home):
    run = Run(cls, home, grad_clip=CLIP)
    run.steps[1][0][4, 0] = np.nan
    with pytest.warns(RuntimeWarning, match="skipped a step") as caught:
        states = run.assert_agree()
    assert [state["skipped_steps"] for state in states] == [1, 1]
    assert len(caught) == 2


@pytest.mark.parametrize("cls", [RowAdagrad, Covering, Cumulative, Lamb])
@each_executor
def test_a_tensor_that_one_rank_holds_back_is_held_on_all(cls, home):
    run = Run(cls, home)
    for gradient in run.steps[1][:3]:
        gradient[-1, -1] = np.nan
    with pytest.warns(RuntimeWarning, match="was not finite") as caught:
        states = run.assert_agree()
    for state in states:
        assert [each["step"] for each in state["state"].values()] == [1, 1, 1, 2, 2]
    assert len(caught) >= 2


@pytest.mark.parametrize(
    ("cls", "clip", "each_step"),
    [(AdamW, None, 0), (AdamW, CLIP, 1), (Lamb, None, 1), (Distance, None, 3)],
)
def test_one_collective_serves_all_the_tensors(cls, clip, each_step):
    run = Run(cls, "host", grad_clip=clip)
    ranks = run.assert_agree()
    assert run.grid.collectives == each_step * len(run.steps) * len(ranks)


def test_a_shard_of_rows_is_rounded_as_those_rows_of_the_whole():
    options = {"multi_precision": False, "use_lowprecision_moment": True}
    run = Run(AdamW, "host", [((9, 20), [0, 0])], (2, 2), ol.bfloat16, **options)
    run.assert_agree(assert_identical)
