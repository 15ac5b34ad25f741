"""The CPU is the reference here; its own tests compare it with independent ones."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import oarlock as ol
from oarlock._runtime import devices
from oarlock.optimizer import ASGD, SGD, Adam, AdamW, Lamb, Muon
from tests.gpu.pairs import SHAPES, Pair, assert_near, each_home, fetch, put
from tests.optimizer.common import (
    assert_identical,
    each_dtype,
    each_element_wise,
    each_optimizer,
    masters_of,
    normal,
    train,
)


@each_optimizer
@each_dtype
@each_home
def test_every_optimizer_agrees_with_the_cpu(cls, dtype, offload):
    pair = Pair(cls, dtype, offload=offload)
    before = fetch(pair.device[0])
    pair.train().assert_agree()
    assert (fetch(pair.device[0]) != before).any()


@pytest.mark.parametrize("dtype", [ol.float16, ol.bfloat16], ids=str)
@each_home
def test_stochastic_rounding_draws_the_noise_of_the_cpu(dtype, offload):
    # With a rate of 1/8 and no decay the arithmetic is exact, so only the noise could differ.
    pair = Pair(SGD, dtype, multi_precision=False, offload=offload).train()
    assert_identical([fetch(weight) for weight in pair.device], pair.host)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (AdamW, {"amsgrad": True, "grad_clip": ol.nn.ClipGradByGlobalNorm(0.5)}),
        (Adam, {"use_lowprecision_moment": True}),
        (Adam, {"weight_decay": ol.regularizer.L1Decay(0.1)}),
        (Adam, {"weight_decay": 0.1, "grad_clip": ol.nn.ClipGradByValue(0.5)}),
        (ASGD, {"batch_num": 2}),
        (ASGD, {"batch_num": 2, "grad_clip": ol.nn.ClipGradByGlobalNorm(0.5)}),
    ],
)
@each_home
def test_options_agree_with_the_cpu(cls, options, offload):
    Pair(cls, offload=offload, **options).train(range(3)).assert_agree()


@each_home
def test_tensors_of_mixed_types_and_missing_gradients_share_a_step(offload):
    kinds, shapes = ["float32", "bfloat16", "float32", "float64"], [(5,), (9,), (), (0, 2)]
    host = [normal([shape], 0, kind)[0] for shape, kind in zip(shapes, kinds, strict=True)]
    pair = Pair(Adam, offload=offload)
    pair.host, pair.device = host, [put(weight) for weight in host]
    pair.cpu, pair.gpu = (Adam(0.1, parameters=w, offload=offload) for w in (host, pair.device))
    for step, absent in enumerate([0, 1, None, 2]):
        gradients = normal(shapes, step, np.float32 if step < 3 else ol.bfloat16)
        pair.step([None if index == absent else g for index, g in enumerate(gradients)])
    pair.assert_agree()
    assert [state["step"] for state in pair.gpu.state_dict()["state"].values()] == [3, 3, 3, 4]


LAYOUTS = {
    "transposed": lambda array: put(array.T.copy()).T,
    "strided": lambda array: put(np.repeat(array, 2, axis=1))[:, ::2],
    "reversed": lambda array: put(array[::-1].copy())[::-1],
    "misaligned": lambda array: put(np.append(array[0, 0], array))[1:].reshape(array.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("role", ["parameter", "gradient"])
@pytest.mark.parametrize("cls", [Adam, Muon])
@each_home
def test_any_layout_gives_the_same_update(cls, layout, role, offload):
    options = {"ns_steps": 0, "ns_dtype": "float64"} if cls is Muon else {}
    host, arrange = normal([(3, 4)], 0), LAYOUTS[layout]
    device = [(arrange if role == "parameter" else put)(host[0])]
    train(cls(0.1, parameters=host, **options), host, range(2))
    optimizer = cls(0.1, parameters=device, offload=offload, **options)
    train(optimizer, device, range(2), arrange if role == "gradient" else put)
    assert_near(device[0], host[0])


@each_home
def test_a_gradient_that_lies_in_a_parameter_is_read_before_the_step(offload):
    first, second = put(np.ones(4, np.float32)), put(np.full(4, 2, np.float32))
    optimizer, zeros = SGD(0.5, [first, second], offload=offload), put(np.zeros(4, np.float32))
    optimizer.apply_gradients([(first, zeros), (second, zeros)])
    optimizer.apply_gradients([(first, second), (second, first)])
    assert (fetch(first).tolist(), fetch(second).tolist()) == ([0.0] * 4, [1.5] * 4)


def sparse(seed, dtype=np.float32, width=4):
    return ol.SparseRows([5, 1, 5, seed % 3, 5], normal([(5, width)], seed, dtype)[0])


@each_element_wise
@each_home
def test_lazy_rows_agree_with_the_cpu(cls, offload):
    pair = Pair(cls, shapes=[(7, 4)], lazy_mode=True, offload=offload)
    before = fetch(pair.device[0])
    pair.step([sparse(0)]).step([sparse(2)]).assert_agree()
    assert_identical(fetch(pair.device[0])[[3, 4, 6]], before[[3, 4, 6]])


@pytest.mark.parametrize("lazy", [False, True], ids=["dense", "lazy"])
@pytest.mark.parametrize(("dtype", "width"), [("float32", 3), ("bfloat16", 16)])
@each_home
def test_sparse_empty_and_dense_gradients_can_follow_each_other(lazy, dtype, width, offload):
    options = {"lazy_mode": lazy, "grad_clip": ol.nn.ClipGradByGlobalNorm(1.0), "offload": offload}
    pair = Pair(AdamW, dtype, [(6, width)], **options)
    nothing = ol.SparseRows(np.zeros(0, np.int64), np.zeros((0, width), dtype))
    for gradient in sparse(0, dtype, width), normal([(6, width)], 1, dtype)[0], nothing:
        pair.step([gradient])
    pair.assert_agree()


HOMES = {"cpu": (np.array, False), "gpu": (put, False), "offload": (put, True)}


@pytest.mark.parametrize("saver", HOMES)
@pytest.mark.parametrize("loader", HOMES)
def test_a_checkpoint_from_any_home_resumes_in_any_other(saver, loader):
    def start(home, weights):
        move, offload = HOMES[home]
        weights = [move(fetch(weight)) for weight in weights]
        options = {"amsgrad": True, "grad_clip": ol.nn.ClipGradByGlobalNorm(1.0)}
        return AdamW(0.1, parameters=weights, offload=offload, **options), weights, move

    whole, weights, move = start(saver, normal([(11,)], 0, ol.bfloat16))
    train(whole, weights, [0], move)
    resumed, others, other_move = start(loader, weights)
    resumed.set_state_dict(whole.state_dict())
    assert_identical(resumed.state_dict(), whole.state_dict())
    train(whole, weights, [1], move)
    train(resumed, others, [1], other_move)
    assert resumed.state_dict()["state"]["0"]["step"] == 2
    expected, actual = (fetch(masters_of(each)) for each in (whole, resumed))
    (assert_identical if saver == loader else assert_near)(actual, expected)


@each_home
def test_the_state_lives_where_it_was_asked_to(offload):
    pair = Pair(Adam, ol.bfloat16, [(3,)], offload=offload).train([0])
    arrays = pair.gpu._stepper.records[0].state.arrays
    assert arrays.keys() == {"moment1", "moment2", "master_low"}
    assert set(map(devices.place_of, arrays.values())) == {
        "cpu" if offload else devices.resolve("gpu")
    }


@pytest.mark.parametrize("cls", [AdamW, Lamb, Muon])
def test_offload_takes_tensors_through_windows_smaller_than_they_are(cls, monkeypatch):
    from oarlock._engine import offload_windows

    monkeypatch.setattr(offload_windows, "WINDOW", 1024)
    monkeypatch.setattr(offload_windows, "PIECE", 50)
    shapes = [(1001,), (3,), (2, 150), (77,), (5, 7, 9)]
    Pair(cls, ol.bfloat16, shapes, offload=True).train().assert_agree()


def test_offload_takes_lazy_rows_that_straddle_windows(monkeypatch):
    from oarlock._engine import offload_windows

    monkeypatch.setattr(offload_windows, "WINDOW", 256)
    pair = Pair(Adam, shapes=[(7, 23)], lazy_mode=True, offload=True)
    pair.step([sparse(0, width=23)]).step([sparse(2, width=23)]).assert_agree()


@each_home
def test_a_refused_step_changes_nothing(offload):
    pair = Pair(Adam, offload=offload).train([0])
    good, other = map(put, normal(SHAPES, 1))
    for bad, message in (fetch(other), "is on cpu"), (other.T, "does not fit"):
        with pytest.raises(ValueError, match=message):
            pair.gpu.apply_gradients(zip(pair.device, [good, bad], strict=True))
    pair.assert_agree()
    pair.train([1]).assert_agree()


def test_parameters_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="must be on one device"):
        SGD(0.1, [np.zeros(2), put(np.zeros(2))])


def test_a_step_keeps_no_gradient_alive():
    weight, gradient = put(np.zeros(4)), put(np.ones(4))
    optimizer, watched = Adam(parameters=[weight]), weakref.ref(gradient)
    optimizer.apply_gradients([(weight, gradient)])
    del gradient
    gc.collect()
    assert watched() is None


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_continues_from_the_steps_that_the_gpu_counted(clone):
    pair = Pair(Adam, shapes=[(3,)], grad_clip=ol.nn.ClipGradByGlobalNorm(1.0)).train([0])
    pair.gpu, pair.device = clone((pair.gpu, pair.device))
    pair.train([1]).assert_agree()


@each_home
def test_a_model_trains_on_the_gpu_as_on_the_cpu(offload):
    weights = []
    for place in "cpu", "gpu":
        weight = ol.Parameter(devices.move(normal([(3, 2)], 0)[0], place))
        inputs = ol.to_tensor(normal([(4, 3)], 1)[0], place=place)
        optimizer = AdamW(0.1, parameters=[weight], offload=offload)
        for _ in range(2):
            optimizer.minimize((ol.matmul(inputs, weight) ** 2).mean())
            optimizer.clear_grad()
        weights.append(weight.numpy())
    assert_near(weights[1], weights[0])
