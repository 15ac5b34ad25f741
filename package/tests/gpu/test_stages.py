"""Users' stages and open state on a GPU, against the same on the CPU."""

import numpy as np
import pytest

import oarlock as ol
from oarlock._runtime import devices
from oarlock.optimizer import Adam
from oarlock.serialization import _tree
from tests.gpu.pairs import Pair, assert_near, each_home, fetch, put
from tests.optimizer.common import assert_identical, normal
from tests.optimizer.staged import (
    STAGED,
    Covering,
    Distance,
    RowAdagrad,
    assert_held_tensor_is_passed_by,
)

CLIP = ol.nn.ClipGradByGlobalNorm(1.0)
each_staged = pytest.mark.parametrize("cls", STAGED, ids=lambda cls: cls.__name__)
each_clip = pytest.mark.parametrize("clip", [None, CLIP], ids=["plain", "clipped"])


@each_staged
@each_home
def test_every_kind_of_stage_runs_as_on_the_cpu(cls, offload):
    shapes = [(), (3,), (2, 3, 2), (0, 2), (5, 7)]
    pair = Pair(cls, ol.float64, shapes, offload=offload, grad_clip=CLIP).train(range(2))
    pair.assert_agree()
    for name, expected in pair.cpu.state_dict().get("common", {}).items():
        assert_near(pair.gpu.state_dict()["common"][name], expected)


@each_home
def test_rows_and_columns_may_be_longer_than_a_part(offload):
    Pair(Covering, ol.float64, [(260, 2), (1, 260)], offload=offload).train([0]).assert_agree()


@each_home
def test_a_lazy_update_reduces_the_listed_rows_alone(offload):
    pair = Pair(RowAdagrad, shapes=[(6, 3)], lazy_mode=True, offload=offload)
    for rows in [4, 1], [5, 4, 4]:
        pair.step([ol.SparseRows(rows, normal([(len(rows), 3)], 1)[0])])
    pair.assert_agree()


@pytest.mark.parametrize("cls", [RowAdagrad, Distance])
@each_home
def test_a_result_that_is_not_finite_leaves_its_tensor_out(cls, offload):
    pair = Pair(cls, shapes=[(2, 2)], offload=offload).train([0])

    def spoil():
        pair.gpu.apply_gradients([(pair.device[0], put(np.float32([[1, np.nan], [1, 1]])))])
        pair.gpu.state_dict()

    with pytest.warns(RuntimeWarning, match="not finite"):
        spoil()
    pair.assert_agree()


@pytest.mark.parametrize("bad", [0, 1])
@each_home
def test_a_held_tensor_has_no_part_in_what_is_per_optimizer(bad, offload):
    assert_held_tensor_is_passed_by(bad, put, offload=offload)


@each_clip
@each_home
def test_edits_of_the_state_reach_the_next_step(clip, offload):
    pair = Pair(Adam, shapes=[(3,), (2,)], grad_clip=clip, offload=offload).train([0])
    for optimizer in pair.cpu, pair.gpu:
        state = optimizer.state_of("0")
        assert state["step"] == 1
        state["moment1"][1] = 3
        state.update(moment2=[1.0, 2.0, 3.0], step=5)
        optimizer.state_of("1").clear()
    place = devices.place_of(pair.gpu.state_of("0")["moment1"])
    assert place == ("cpu" if offload else devices.resolve("gpu"))
    pair.train([1]).assert_agree()


@each_clip
@each_home
def test_parameters_may_be_added_replaced_and_stepped_alone(clip, offload):
    pair = Pair(Adam, shapes=[(3, 2), (2,)], grad_clip=clip, offload=offload).train([0])
    for optimizer, weights, move in (pair.cpu, pair.host, np.array), (pair.gpu, pair.device, put):
        weights[0] = move(normal([(2, 2)], 1)[0])
        optimizer.replace_parameter("0", weights[0], rows=[-1, 2])
        weights.append(move(normal([(4,)], 2)[0]))
        optimizer.add_param_group({"params": weights[2], "beta1": 0.5})
        for weight in [*weights, weights[1]] * 2:
            optimizer.apply_gradients([(weight, move(np.ones(weight.shape, np.float32)))])
    pair.train([1]).assert_agree()


def test_a_state_dict_without_a_copy_stays_on_the_gpu_and_can_be_saved():
    pair = Pair(Adam, shapes=[(3,)], grad_clip=CLIP).train([0])
    live = pair.gpu.state_dict(copy=False)
    assert devices.place_of(live["state"]["0"]["moment1"]) != "cpu"
    saved = _tree.join(*_tree.split(live), return_numpy=True)  # all of a save that meets a GPU
    assert_identical(saved["state"], pair.gpu.state_dict()["state"])
    pair.train([1])
    assert_near(fetch(live["state"]["0"]["moment1"]), pair.cpu.state_of("0")["moment1"])
