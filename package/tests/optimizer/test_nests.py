"""Parameters and gradients as nests of dicts, lists and tuples."""

import collections
import copy
import pickle
import types
from typing import NamedTuple

import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer import SGD, AdamW, Momentum
from tests.optimizer.common import assert_identical, normal


class Layer(NamedTuple):
    w: object
    b: object


class Reversed(NamedTuple):
    b: object
    w: object


def leaves(seed=0):
    """They have one shape, so that only its place tells whose a gradient is."""
    return normal([(2,)] * 4, seed)


def keys_of(optimizer):
    return list(optimizer.state_dict()["state"])


#: Each makes a nest of four leaves, which have these keys.
NESTS = {
    "0 1 2 3": lambda a, b, c, d: [a, b, c, d],
    "a b c d": lambda a, b, c, d: {"a": a, "b": b, "c": c, "d": d},
    "p q r s": lambda a, b, c, d: [("p", a), ("q", b), ("r", c), ("s", d)],
    "0.0 0.1 1.0 1.1": lambda a, b, c, d: [(a, b), (c, d)],
    "0.0 0.1 2.0 2.1": lambda a, b, c, d: ([a, b], (), (c, d)),
    "0.w 0.b 1.w 1.b": lambda a, b, c, d: [{"w": a, "b": b}, {"w": c, "b": d}],
    "0.w 0.b 1 3": lambda a, b, c, d: [Layer(a, b), c, None, d],
    "w.0 w.1 b.w b.b": lambda a, b, c, d: Layer([a, b], Layer(c, d)),
    "x.w y.0 y.1.z 7": lambda a, b, c, d: {"x": Layer(a, None), "y": (b, {"z": c}), 7: d, "e": {}},
    "l.k l.b m.k m.b": lambda a, b, c, d: {
        "params": {"l": {"k": a, "b": b}, "m": {"k": c, "b": d}}
    },
    "g.k g.b d.k d.b": lambda a, b, c, d: {
        "g": {"params": {"k": a, "b": b}},
        "d": {"params": types.MappingProxyType({"k": c, "b": d})},
    },
    "l.k l.b 1.l.k 1.l.b": lambda a, b, c, d: [
        {"params": {"l": {"k": a, "b": b}}},
        {"params": {"l": {"k": c, "b": d}}},
    ],
    "l.k l.b params.0 params.1": lambda a, b, c, d: [
        ("l", collections.OrderedDict(k=a, b=b)),
        ("params", [c, d]),
    ],
    "u.k u.b v.k v.b": lambda a, b, c, d: {("u", "k"): a, ("u", "b"): b, "v": {"k": c, "b": d}},
}
each_nest = pytest.mark.parametrize("keys", NESTS)


def by_pairs(steps=3):
    weights = leaves()
    optimizer = AdamW(0.1, parameters=weights, grad_clip=ol.nn.ClipGradByGlobalNorm(1.0))
    for step in range(1, steps + 1):
        optimizer.apply_gradients(list(zip(weights, leaves(step), strict=True)))
    return weights


@each_nest
def test_a_nest_is_named_by_path_and_steps_as_its_pairs_do(keys):
    weights, nest = leaves(), NESTS[keys]
    optimizer = AdamW(0.1, parameters=nest(*weights), grad_clip=ol.nn.ClipGradByGlobalNorm(1.0))
    for step in 1, 2:
        optimizer.apply_gradients(nest(*leaves(step)))
    optimizer.apply_gradients(list(zip(weights, leaves(3), strict=True)))
    assert keys_of(optimizer) == keys.split()
    assert_identical(weights, by_pairs())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_optimizer_takes_the_same_nest(clone):
    weights, nest = leaves(), NESTS["0.w 0.b 1 3"]
    optimizer = AdamW(0.1, parameters=nest(*weights), grad_clip=ol.nn.ClipGradByGlobalNorm(1.0))
    optimizer.apply_gradients(nest(*leaves(1)))
    copies, other = clone((weights, optimizer))
    other.apply_gradients(nest(*leaves(2)))
    assert_identical([weights, copies], [by_pairs(1), by_pairs(2)])


def test_the_order_of_a_dict_does_not_matter_from_step_to_step():
    a, b = np.zeros(1), np.zeros(1)
    optimizer = SGD(1.0, {"z": {"b": b}, "a": a})
    optimizer.apply_gradients({"a": np.ones(1), "z": {"b": np.full(1, 10.0)}})
    optimizer.apply_gradients({"z": {"b": np.full(1, 20.0)}, "a": np.full(1, 2.0)})
    optimizer.apply_gradients({"z": None, "a": [4.0]})
    optimizer.apply_gradients({"z": {"b": np.full(1, 40.0)}, "a": None})
    assert (a.item(), b.item()) == (-7, -70)


def test_a_flat_named_tuple_has_names_and_keeps_the_keys_of_a_list():
    layer = Layer(np.ones(1), np.ones(1))
    optimizer = AdamW(0.5, parameters=layer, weight_decay=1, apply_decay_param_fun="w".__eq__)
    optimizer.apply_gradients(Layer(np.zeros(1), np.zeros(1)))
    assert (layer.w.item(), layer.b.item(), keys_of(optimizer)) == (0.5, 1, ["0", "1"])
    assert optimizer.state_of("b")["step"] == 1


G = np.ones(2)


@pytest.mark.parametrize("stepped", [False, True], ids=["first", "later"])
@pytest.mark.parametrize(
    ("gradients", "error", "message"),
    [
        ({"l": [Layer(G, G), {"k": G}]}, ValueError, "no gradient at 'v'"),
        ({"l": [Layer(G, G), {}], "v": G}, ValueError, "no gradient at 'l.1.k'"),
        ({"l": [Layer(G, G), {"q": G}], "v": G}, ValueError, "no gradient at 'l.1.k'"),
        ({"l": [Layer(G, G)], "v": G}, ValueError, "no gradient at 'l.1.k'"),
        ({"l": [(G,), {"k": G}], "v": G}, ValueError, "no gradient at 'l.0.b'"),
        ({"l": [Layer(G, G), {"k": G, "q": G}], "v": G}, ValueError, "a leaf at 'l.1.q'"),
        ({"l": [Layer(G, G), {"k": G}, [G]], "v": G}, ValueError, "a leaf at 'l.2.0'"),
        ({"l": [Layer(G, G), {"k": G}], "v": G, "n": G}, ValueError, "a leaf at 'n'"),
        ({"l": [Layer(G, G), {"k": G}], "v": {"w": G}}, ValueError, "a leaf at 'v.w'"),
        ({"params": {"l": None, "v": G}, "stats": [G]}, ValueError, "a leaf at 'stats.0'"),
        ({"l": [Reversed(G, G), {"k": G}], "v": G}, ValueError, "fields .* at 'l.0'"),
        ({"l": [Layer(G, G), {"k": G}], "v": [np.ones(()), np.ones(())]}, TypeError, "list at 'v'"),
        ({"l": [np.ones((2, 2)), {"k": G}], "v": G}, TypeError, "ndarray at 'l.0'"),
        ({"l": [Layer(G, G), [G]], "v": G}, TypeError, "at 'l.1', where .* a dict"),
        ({"l": [Layer(G, G), {"k": np.ones(3)}], "v": G}, ValueError, r"l.1.k has shape \[3\]"),
        ({"l": [Layer(G, G), {"k": 1.0}], "v": G}, ValueError, r"shape \[\] at 'l.1.k'"),
        ([G, G, G, G], TypeError, "list at the top"),
        (None, TypeError, "not None"),
    ],
)
def test_a_nest_that_does_not_fit_is_refused_by_path(gradients, error, message, stepped):
    a, b, c, d = weights = leaves()
    optimizer = SGD(1.0, {"l": [Layer(a, b), {"k": c}], "v": d, "n": None})
    if stepped:
        optimizer.apply_gradients({"l": [Layer(0 * G, 0 * G), {"k": 0 * G}], "v": 0 * G})
    with pytest.raises(error, match=message):
        optimizer.apply_gradients(gradients)
    assert_identical(weights, leaves())


def test_a_defaultdict_is_not_given_the_key_that_it_lacks():
    optimizer = SGD(1.0, {"a": np.zeros(2), "b": np.zeros(2)})
    optimizer.apply_gradients(collections.defaultdict(G.copy, a=G, b=G))
    gradients = collections.defaultdict(G.copy, a=G)
    with pytest.raises(ValueError, match="no gradient at 'b'"):
        optimizer.apply_gradients(gradients)
    assert list(gradients) == ["a"]


@pytest.mark.parametrize(
    ("parameters", "error", "message"),
    [
        ({"l": {"w": G, "scale": 1.0}}, TypeError, r"at 'l.scale'.*np.array"),
        ({"l": [G, "relu"]}, TypeError, "at 'l.1'"),
        ({"l": {"count": np.ones(1, int)}}, TypeError, "l.count must be"),
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, ValueError, "named 'a.b'"),
        ([{"param": [G], "learning_rate": 0.1}], ValueError, "needs the key 'params'"),
        ({"params": {"w": G}, "batch_stats": {"mean": G}}, ValueError, "pass only its 'params'"),
        ({"l": {"w": None}}, ValueError, "empty"),
    ],
)
def test_a_bad_nest_of_parameters_is_refused(parameters, error, message):
    with pytest.raises(error, match=message):
        SGD(1.0, parameters)


def test_what_could_be_pairs_or_a_nest_is_refused():
    w, b = np.ones(2), np.ones(2)
    optimizer = SGD(1.0, [(w, b)])
    with pytest.raises(ValueError, match=r"could be .* pairs or a nest"):
        optimizer.apply_gradients([(w, G)])
    with pytest.raises(TypeError, match="like one pair"):
        SGD(1.0, [w, b]).apply_gradients((w, G))
    assert w.tolist() == b.tolist() == [1, 1]
    optimizer.apply_gradients(zip([w], [2 * G], strict=True))
    optimizer.apply_gradients([(w.copy(), 4 * G)])
    assert (w.tolist(), b.tolist()) == ([0, 0], [-3, -3])


def test_what_fits_in_one_way_alone_is_read_in_that_way():
    w, b = np.ones((2, 2)), np.ones(2)
    optimizer = SGD(0.5, [(w, b)])
    optimizer.apply_gradients([(w, b)])  # the gradient of half the squared norm
    optimizer.apply_gradients([(w, np.ones((2, 2)))])
    assert (w.tolist(), b.tolist()) == ([[0, 0], [0, 0]], [0.5, 0.5])


def test_pairs_for_a_group_of_two_are_never_taken_for_its_nest():
    a, b = np.ones(2), np.ones(2)
    optimizer = SGD(1.0, [{"params": [a, b]}])
    optimizer.apply_gradients([(a, 3 * G)])
    with pytest.raises(ValueError, match="not among"):
        optimizer.apply_gradients([(a.copy(), G)])
    assert (a[0], b[0]) == (-2, 1)


def test_a_tied_parameter_takes_one_gradient():
    w = np.zeros(2)
    optimizer = SGD(1.0, {"input": w, "output": w})
    optimizer.apply_gradients({"input": None, "output": G})
    with pytest.raises(ValueError, match="second gradient at 'output'; pass their sum"):
        optimizer.apply_gradients({"input": G, "output": G})
    assert w.tolist() == [-1, -1]


#: Two groups, the whole that they make, and its keys.
SPLITS = {
    "0 1 2 3": (lambda a, b: [a, b], lambda c, d: [c, d], NESTS["0 1 2 3"]),
    "a b c d": (lambda a, b: {"a": a, "b": b}, lambda c, d: {"c": c, "d": d}, NESTS["a b c d"]),
    "0.w 0.b 1.w 1.b": (
        lambda a, b: [{"w": a, "b": b}],
        lambda c, d: [{"w": c, "b": d}],
        NESTS["0.w 0.b 1.w 1.b"],
    ),
    "0.w 1.w 0.b 1.b": (
        lambda a, b: [Layer(a, None), Layer(b, None)],
        lambda c, d: [Layer(None, c), Layer(None, d)],
        lambda a, b, c, d: [Layer(a, c), Layer(b, d)],
    ),
    "l.k m.k l.b m.b": (
        lambda a, b: {"params": {"l": {"k": a}, "m": {"k": b}}},
        lambda c, d: {"l": {"b": c}, "m": {"b": d}},
        lambda a, b, c, d: {"params": {"l": {"k": a, "b": c}, "m": {"k": b, "b": d}}},
    ),
}


@pytest.mark.parametrize("added", [False, True], ids=["constructor", "add_param_group"])
@pytest.mark.parametrize("keys", SPLITS)
def test_groups_take_one_nest_each_or_the_whole_that_they_make(keys, added):
    first, second, whole = SPLITS[keys]
    weights = [np.zeros(1) for _ in range(4)]
    groups = [{"params": first(*weights[:2])}, {"params": second(*weights[2:]), "learning_rate": 2}]
    optimizer = SGD(1.0, first(*weights[:2]) if added else groups)
    a, b, c, d = (np.full(1, value) for value in (1.0, 2.0, 3.0, 4.0))
    if added:
        optimizer.apply_gradients(first(0 * a, 0 * b))
        optimizer.add_param_group(groups[1])
    for _ in range(2):
        optimizer.apply_gradients(whole(a, b, c, d))
    optimizer.apply_gradients([first(a, b), second(c, d)])
    optimizer.apply_gradients([{"params": first(a, b)}, groups[1] | {"params": second(c, d)}])
    assert [each.item() for each in weights] == [-4, -8, -24, -32]
    assert keys_of(optimizer) == keys.split()


def test_an_added_group_needs_its_gradients_too():
    optimizer = SGD(1.0, {"body": {"w": np.zeros(2)}})
    optimizer.apply_gradients({"body": {"w": G}})
    optimizer.add_param_group({"params": {"head": {"w": np.zeros(2)}}})
    with pytest.raises(ValueError, match=r"no gradient at 'head\.w'"):
        optimizer.apply_gradients({"body": {"w": G}})


def test_a_nest_that_fits_the_groups_in_two_ways_is_refused():
    a, b, c = np.zeros(2), np.zeros(2), np.zeros(2)
    optimizer = SGD(1.0, [{"params": [None, [a, None]]}, {"params": [b, [None, c]]}])
    with pytest.raises(ValueError, match="in two ways"):
        optimizer.apply_gradients([None, [G, None]])


def test_a_refused_group_leaves_the_nest_as_it_was():
    w = np.zeros(2)
    optimizer = SGD(1.0, {"l": {"w": w}})
    with pytest.raises(ValueError, match="another group"):
        optimizer.add_param_group({"params": {"m": [np.zeros(1), w]}})
    optimizer.apply_gradients({"l": {"w": G}})
    assert w.tolist() == [-1, -1]


def test_a_group_within_a_nest_lays_its_options_over_those_around_it():
    a, b = np.ones(1), np.ones(1)
    inner = {"params": {"w": b}, "learning_rate": 0.5}
    optimizer = SGD(1.0, {"params": {"a": a, "head": inner}, "learning_rate": 4, "weight_decay": 1})
    optimizer.apply_gradients({"a": [1.0], "head": {"w": [1.0]}})
    assert (a.item(), b.item(), keys_of(optimizer)) == (-7, -3, ["a", "head.w"])


def test_a_replaced_parameter_keeps_its_place():
    nest = {"l": [np.zeros(2), np.zeros(1)]}
    optimizer = Momentum(1.0, 0.5, nest)
    optimizer.apply_gradients({"l": [np.array([2.0, 4.0]), np.ones(1)]})
    grown = np.zeros(3)
    optimizer.replace_parameter("l.0", grown, rows=[1, -1, 0])
    optimizer.apply_gradients({"l": [np.ones(3), np.ones(1)]})
    assert grown.tolist() == [-3, -1, -2]


def test_a_lone_array_takes_a_lone_gradient():
    w = np.zeros((2, 2))
    SGD(1.0, w).apply_gradients(np.eye(2))
    assert w.tolist() == [[-1, 0], [0, -1]]


def test_a_nest_of_tensors_trains_under_a_scaler_and_obeys_freezing():
    w, u = ol.Parameter([3.0]), ol.Parameter([3.0], trainable=False)
    nest = [(w, u)]
    optimizer, scaler = SGD(0.25, nest), ol.amp.GradScaler()
    scaled = scaler.scale((w * w + u).sum())
    scaled.backward()
    scaler.minimize(optimizer, scaled, parameters=nest)
    optimizer.clear_grad()
    optimizer.minimize((w * w + u).sum())
    optimizer.apply_gradients([(ol.to_tensor([1.0]), ol.to_tensor([1.0]))])
    assert (w.item(), u.item()) == (0.5, 3)


def test_a_static_program_takes_a_nest():
    w = ol.Parameter([3.0])
    optimizer = SGD(0.25, {"l": {"w": w}})
    with ol.static.program_guard(program := ol.static.Program()):
        x = ol.static.data("x", [1])
        ((_, gradient),) = optimizer.backward((w * x).sum())
        optimizer.apply_gradients({"l": {"w": gradient}})
    ol.static.Executor().run(program, feed={"x": np.full(1, 4, np.float32)})
    assert w.item() == 2
