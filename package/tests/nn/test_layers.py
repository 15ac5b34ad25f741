import copy

import numpy as np
import pytest

import oarlock as ol
from oarlock import nn
from oarlock.nn import functional as F


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.ReLU())
        self.heads = [nn.Linear(4, 2, bias_attr=False), nn.Linear(4, 2, ol.ParamAttr("mine"))]
        self.tied = self.body[0]
        self.scale = self.create_parameter([1])


PATHS = [
    "scale",
    "body.0.weight",
    "body.0.bias",
    "heads.0.weight",
    "heads.1.weight",
    "heads.1.bias",
]


def test_each_parameter_is_found_once_and_named_by_its_path():
    for net in Net(), Net(), copy.deepcopy(Net()):
        net.body[:1]  # a second holder must not rename them
        assert list(net.state_dict()) == PATHS
        assert [p.name for p in net.parameters()] == [*PATHS[:4], "mine", PATHS[5]]
        assert len(net.parameters(include_sublayers=False)) == 1


def test_a_state_is_a_snapshot_that_loads_in_place(tmp_path):
    first, second = Net(), Net()
    state, memory = first.state_dict(), np.asarray(second.scale)
    first.scale.set_value([9.0])
    ol.save(state, tmp_path / "net")
    second.set_state_dict(ol.load(tmp_path / "net"))
    assert memory[0] == state["scale"][0] != 9
    np.testing.assert_equal(second.state_dict(), state)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"weight": [[5.0]], "bias": [1.0, 2.0]}, r"\['bias'\] must have shape \[1\]"),
        ({"weight": [[5.0]], "b": [1.0]}, r"missing \['bias'\], unexpected \['b'\]"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(state, message):
    layer = nn.Linear(1, 1, nn.initializer.Assign([2.0]))
    with pytest.raises(ValueError, match=message):
        layer.set_state_dict(state)
    assert layer.set_state_dict({"b": 0}, strict=False) == (["weight", "bias"], ["b"])
    assert layer.weight.item() == 2


def test_a_parameter_cannot_be_replaced_by_a_result():
    layer = nn.Linear(1, 1)
    with pytest.raises(TypeError, match="set_value"):
        layer.weight -= 1


def test_weights_start_with_the_xavier_spread():
    ol.seed(0)
    weight = nn.Linear(200, 100).weight.numpy()
    assert (weight.max(), weight.var()) == pytest.approx((np.sqrt(6 / 300), 2 / 300), rel=0.02)


def test_param_attr_reaches_the_parameter():
    decay = ol.regularizer.L1Decay(0.1)
    attr = ol.ParamAttr(learning_rate=2, regularizer=decay, trainable=False, need_clip=False)
    w = nn.Linear(1, 1, attr).weight
    assert (w.learning_rate, w.regularizer, w.stop_gradient, w.need_clip) == (2, decay, True, False)


def test_to_converts_parameters_and_gradients():
    layer = nn.Linear(2, 1)
    layer(ol.ones([3, 2])).backward()
    layer.to(dtype="bfloat16")
    assert (layer.bias.dtype, layer.bias.grad.dtype, layer.bias.grad.item()) == (
        *[ol.bfloat16] * 2,
        3,
    )


def test_sparse_gradients_stay_sparse_until_they_meet_a_dense_one():
    table = nn.Embedding(4, 1, sparse=True, dtype="bfloat16")
    ids = np.array([1, 1])
    (table(ids) + table([3, 1])).backward()
    ids[:] = 0
    table([2]).backward()
    assert table.weight.grad.to_dense(4).ravel().tolist() == [0, 3, 1, 1]
    (table([0]).sum() + table.weight.sum()).backward()
    assert (table.weight.grad.dtype, table.weight.grad.T.tolist()) == (ol.bfloat16, [[2, 4, 2, 2]])


def test_cross_entropy_with_masked_classes_and_ignored_rows():
    scores = ol.Parameter([[0.0, 0.0, -np.inf]])
    hard, soft = F.cross_entropy(scores, [0]), F.cross_entropy(scores, [[1, 0, 0]], soft_label=True)
    ignored = F.cross_entropy(scores, [-100])
    (hard + soft + ignored).backward()
    assert [hard.item(), soft.item(), ignored.item()] == pytest.approx([np.log(2), np.log(2), 0])
    assert scores.grad.tolist() == [[-1, 1, 0]]


@pytest.mark.parametrize("label", [[1, 0], np.array([1, 0], np.uint8), np.array([[1.0], [0.0]])])
def test_labels_come_in_any_form(label):
    assert F.cross_entropy(np.log([[1.0, 3.0], [3.0, 1.0]]), label).item() == pytest.approx(
        np.log(4 / 3)
    )


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_small_and_large_batches_agree(dtype, reduction):
    scores = np.array([[1e4, 1e4 - 1, -np.inf], [np.nan, 0, 0], [0, 2, -30]], dtype)
    results = []
    for copies in 1, 1024:
        x = ol.Parameter(np.tile(scores, (copies, 1)))
        loss = F.cross_entropy(x, [1, -100, 2] * copies, reduction=reduction)
        loss.backward()
        per_loss, per_row = (1, copies) if reduction == "mean" else (copies, 1)
        results.append([loss.item() / per_loss, *x.grad.numpy()[:3].ravel() * per_row])
        assert np.isnan(F.cross_entropy(x, [1, 1, 2] * copies).item())
    assert results[0] == pytest.approx(results[1], rel=8 * float(np.finfo(dtype).eps))


def test_a_probability_of_zero_for_another_class_is_harmless():
    p = ol.Parameter([[0.5, 0.5, 0.0]])
    F.cross_entropy(p, [0], use_softmax=False).backward()
    assert p.grad.tolist() == [[-2, 0, 0]]


def test_a_float16_loss_does_not_overflow_on_the_way():
    assert F.mse_loss(ol.to_tensor([400.0, 0, 0, 0], "float16"), 0).item() == 40000


def test_relu_passes_nothing_back_where_it_is_off():
    x = ol.Parameter([-1.0, 4.0])
    ol.sqrt(F.relu(x)).backward()
    assert x.grad.tolist() == [0, 0.25]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.mse_loss(x[:, :1], x[:, 0]), "wrong pairs"),
        (lambda x: F.mse_loss(x, x, "avg"), "reduction must be"),
        (lambda x: F.cross_entropy(x, [0, 3]), "from 0 to 2, but one is 3"),
        (lambda x: F.cross_entropy(x, [0, -1]), "but one is -1"),
        (lambda x: F.cross_entropy(x, [0, 0.5]), "must hold integers"),
        (lambda x: F.cross_entropy(x, x), "soft_label=True"),
        (lambda x: F.cross_entropy(x, [0, 1], [1.0]), "weight must have shape"),
        (lambda x: nn.Linear(2, 2)(x), r"length 2 \(in_features\)"),
        (lambda x: nn.Linear(2, 3, nn.initializer.Assign(x.T)), "Assign holds"),
        (lambda x: nn.Embedding(3, 2)([-1]), "from 0 to 2"),
        (lambda x: nn.Embedding(3, 2, 3), "padding_idx"),
        (lambda x: nn.Sequential([nn.ReLU(), nn.ReLU()]), "unpack a list"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(ol.ones([2, 3]))


@pytest.mark.parametrize("fill", [-np.inf, np.nan])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight": [1.0, 2.0]},
        {"label_smoothing": 0.1},
        {"weight": [1.0, 2.0], "reduction": "sum"},
    ],
    ids=str,
)
def test_an_ignored_row_has_no_say_whatever_it_holds(fill, options):
    def run(scores, labels):
        x = ol.Parameter(scores)
        loss = ol.nn.functional.cross_entropy(x, labels, **options)
        loss.backward()
        return loss.item(), x.grad.tolist()

    loss, gradient = run([[0.5, 2.0]], [1])
    assert run([[0.5, 2.0], [fill, fill]], [1, -100]) == (loss, [*gradient, [0, 0]])


def test_nor_has_a_row_whose_class_weighs_nothing():
    x = ol.Parameter([[0.0, 0.0], [-np.inf, 0.0]])
    loss = ol.nn.functional.cross_entropy(x, [1, 0], weight=[0.0, 1.0])
    loss.backward()
    assert (loss.item(), x.grad.tolist()) == (pytest.approx(np.log(2)), [[0.5, -0.5], [0, 0]])


@pytest.mark.parametrize("name", ["forward", "training", "parameters"])
def test_a_sublayer_cannot_hide_a_member_of_its_layer(name):
    with pytest.raises(ValueError, match=f"would hide Layer.{name}"):
        nn.Sequential((name, nn.ReLU()))


def test_a_layer_that_was_cast_makes_parameters_of_its_new_type():
    model = Net().to(dtype="float64")
    assert model.body.create_parameter([2]).dtype == np.float64
