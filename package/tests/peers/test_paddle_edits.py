"""Whatever a program does to a class of oarlock.paddle is obeyed or refused."""

import collections
import copy
import pickle

import numpy as np
import paddle
import pytest

from tests.peers.paddle_runs import (
    BETAS,
    OPTIONS,
    OURS,
    THEIRS,
    assert_close,
    assert_same_run,
    groups_of,
    loss_of,
    model,
    run,
    train,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:paddle")
L1Decay, L2Decay = paddle.regularizer.L1Decay, paddle.regularizer.L2Decay


def edited(name, edit, *, grouped=False, **options):
    """Return a job that makes an edit, which is code about `opt` and `net`, in mid-run."""

    def job(library):
        network = model()
        parameters = groups_of(network, {}, {}) if grouped else network.parameters()
        given = copy.deepcopy(options) | (BETAS if name.startswith("Adam") else {})
        optimizer = getattr(library, name)(0.05, parameters=parameters, **given)
        train(network, optimizer, 3)
        names = {"opt": optimizer, "net": network, "w": network[0].weight}
        exec(edit, globals() | names | {"collections": collections})
        return train(network, optimizer, 3)

    return job


def assert_obeyed(name, edit, meaning=None, *, grouped=False, **options):
    """Check an edit against itself on Paddle, or where Paddle ignores it, against its meaning."""
    job = edited(name, edit, grouped=grouped, **options)
    ours = assert_same_run(job, meaning and edited(name, meaning, **options))
    assert abs(ours - run(edited(name, "", grouped=grouped, **options), OURS)).max() > 1e-4


CLIP = {"grad_clip": paddle.nn.ClipGradByGlobalNorm(0.5)}
FIRST = "for p in net[0].parameters(): "


@pytest.mark.parametrize(
    ("name", "edit", "options"),
    [
        ("SGD", "opt.set_lr(0.01)", {}),
        ("SGD", "opt.set_lr_scheduler(THEIRS.lr.StepDecay(0.1, 1, 0.5))", {}),
        ("SGD", "opt._learning_rate = THEIRS.lr.StepDecay(0.1, 1, 0.5)", {}),
        ("SGD", "opt._global_learning_rate().fill_(0.25)", {}),
        ("SGD", "opt._grad_clip = paddle.nn.ClipGradByValue(0.01)", {}),
        ("SGD", "opt._grad_clip = None", CLIP),
        ("SGD", "opt._grad_clip.clip_norm = 0.01", CLIP),
        ("SGD", "w.need_clip = False", CLIP),
        ("SGD", "opt.regularization = L1Decay(0.1)", {}),
        ("SGD", "opt.regularization._coeff = 0.5", {"weight_decay": 0.1}),
        ("SGD", "w.regularizer = L2Decay(0.5)", {"weight_decay": 0.1}),
        ("SGD", "w.optimize_attr['learning_rate'] = 0.1", {}),
        ("SGD", "w.optimize_attr['learning_rate'] = paddle.to_tensor(0.25, 'float64')", {}),
        ("SGD", "del opt._parameter_list[0]", {}),
        ("Momentum", "opt._param_groups = net[2].parameters()", {}),
        ("Momentum", "opt._momentum = 0.5; opt._use_nesterov = True", {}),
        ("Momentum", "opt._regularization_coeff = 0.5", {"weight_decay": 0.1}),
        ("Momentum", "opt.regularization = L1Decay(0.1)", {"weight_decay": 0.1}),
        ("Momentum", "opt._accumulators['velocity'][w.name].scale_(3.0)", {}),
        ("Momentum", "opt._accumulators['velocity'][w.name] = paddle.ones_like(w)", {}),
        ("Adam", "opt._parameter_list = net[2].parameters()", {}),
        ("Adam", "opt._epsilon = 0.1", {}),
        ("Adam", "opt._get_accumulator('moment1', w).zero_()", {}),
        ("Adam", "opt._accumulators.clear(); opt._already_create_accumulator.clear()", {}),
        (
            "Adam",
            "opt._accumulators = collections.defaultdict(dict)\n"
            "opt._already_create_accumulator = set()",
            {},
        ),
        (
            "Adam",
            "for column in opt._accumulators.values(): del column[w.name]\n"
            "opt._already_create_accumulator.discard(w.name)",
            {},
        ),
        (
            "Adam",
            "opt._get_accumulator('beta1_pow_acc', w).fill_(0.875)\n"
            "opt._get_accumulator('beta2_pow_acc', w).fill_(0.9921875)",
            {},
        ),
        ("AdamW", "opt._weight_decay = 0.5", {}),
        ("AdamW", "opt.regularization = L2Decay(0.5)", {}),
        ("AdamW", "opt._apply_decay_param_fun = lambda name: 'w' in name", {"weight_decay": 0.5}),
        ("Lamb", "opt._lamb_weight_decay = 0.0; opt.always_adapt = True", {}),
        ("RMSProp", "opt._rho = 0.5", {}),
    ],
)
def test_an_edit_that_paddle_obeys(name, edit, options):
    assert_obeyed(name, edit, **options)


@pytest.mark.parametrize(
    ("name", "edit", "meaning"),
    [
        ("SGD", "opt._learning_rate = 0.01", "opt.set_lr(0.01)"),
        ("SGD", "opt._learning_rate = np.float32(0.25)", "opt.set_lr(0.25)"),
        ("SGD", "opt.regularization = 0.5", "opt.regularization = L2Decay(0.5)"),
        ("SGD", "opt._grad_clip = paddle.nn.ClipGradByGlobalNorm(0.01)", None),
        (
            "SGD",
            "opt._param_groups[0]['learning_rate'] = 0.1",
            FIRST + "p.optimize_attr['learning_rate'] = 0.1",
        ),
        (
            "Momentum",
            "opt._parameter_list[0]['weight_decay'] = 0.5",
            FIRST + "p.regularizer = L2Decay(0.5)",
        ),
        ("SGD", "opt._param_groups.pop()", "del opt._parameter_list[2:]"),
        ("Adam", "del opt._param_groups[0]['params'][0]", "del opt._parameter_list[0]"),
        ("Adam", "opt._default_dict['epsilon'] = 0.1", "opt._epsilon = 0.1"),
        ("AdamW", "opt._weight_decay = 0.5; opt._epsilon = 0.1", None),
        ("AdamW", "for g in opt._param_groups: g['weight_decay'] = 0.5", "opt._weight_decay = 0.5"),
    ],
)
def test_an_edit_of_a_grouped_optimizer_has_the_meaning_of_a_plain_ones(name, edit, meaning):
    assert_obeyed(name, edit, meaning or edit, grouped=True)


@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("name", ["Adam", "AdamW", "Momentum"])
def test_a_group_that_is_added_late(name, is_grouped):
    def job(library):
        network = model()
        first, second = groups_of(network, {}, {"learning_rate": 0.5})
        if library is THEIRS:  # only its AdamW can add a group
            optimizer = getattr(library, name)(0.05, parameters=[first, second], weight_decay=0.1)
            network[2].weight.stop_gradient = network[2].bias.stop_gradient = True
        else:
            parameters = [first] if is_grouped else first["params"]
            optimizer = getattr(library, name)(0.05, parameters=parameters, weight_decay=0.1)
        train(network, optimizer)
        network.clear_gradients()
        network[2].weight.stop_gradient = network[2].bias.stop_gradient = False
        if library is OURS:
            optimizer._add_param_group(second)
        return train(network, optimizer)

    assert_same_run(job)


def test_a_parameter_that_leaves_and_returns_keeps_its_state():
    def job(library):
        network = model()
        optimizer = library.Adam(0.05, parameters=network.parameters())
        train(network, optimizer)
        weight = optimizer._parameter_list.pop(0)
        train(network, optimizer)
        optimizer._parameter_list.append(weight)
        return train(network, optimizer)

    assert_same_run(job)


def test_an_accumulator_that_is_held_stays_live():
    def job(library):
        network = model()
        optimizer = library.Adam(0.05, parameters=network.parameters())
        train(network, optimizer)
        moment = optimizer._get_accumulator("moment1", network[0].weight)
        train(network, optimizer)
        seen = moment.numpy().ravel()
        moment.scale_(-2.0)
        return np.append(train(network, optimizer), seen)

    assert_same_run(job)


def test_a_pruned_parameter_goes_on_with_its_pruned_accumulators():
    def job(library):
        weight = paddle.create_parameter([3], "float64")
        weight.set_value(np.arange(1.0, 4.0))
        optimizer = library.Adam(0.1, parameters=[weight])
        for is_last in False, True:
            weight.square().sum().backward()
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)
            if is_last:
                return weight.numpy()
            for name in "moment1", "moment2":
                column = optimizer._accumulators[name]
                column[weight.name] = column[weight.name][1:].clone()
            weight.get_tensor().set(weight.numpy()[1:], paddle.CPUPlace())

    assert_same_run(job)


def test_master_weights_are_read_and_written():
    weight = paddle.ones([2], "bfloat16")
    weight.stop_gradient = False
    optimizer = OURS.SGD(2**-12, [weight], multi_precision=True)
    weight.grad = paddle.ones([2], "bfloat16")
    optimizer.step()
    master = optimizer._master_weights[weight.name]
    assert master.tolist() == [1 - 2**-12] * 2
    master.set_value(np.float32([3 + 2**-11, 5]))
    optimizer.step()
    assert master.tolist() == [3 + 2**-12, 5 - 2**-12]
    assert weight.astype("float32").tolist() == [3, 5]


@pytest.mark.parametrize(
    ("name", "edit", "error", "message"),
    [
        ("SGD", "opt._learning_rate = -1.0", ValueError, "at least 0"),
        ("SGD", "opt._grad_clip = 1.0", TypeError, "grad_clip"),
        ("SGD", "opt._param_groups[0]['lr'] = 0.1", ValueError, "multiplier"),
        ("SGD", "opt._param_groups[1]['params'].append(w)", ValueError, "two groups"),
        ("SGD", "opt._add_param_group({'params': w})", ValueError, "two groups"),
        ("SGD", "opt._master_weights[w.name] = w * 2", ValueError, "there is none"),
        ("SGD", "opt.use_fusion_storage()", NotImplementedError, "cannot be fused"),
        ("Adam", "opt._beta1 = 2", ValueError, "beta1"),
        ("Adam", "opt._accumulators['moment1'][w.name] = w[0]", ValueError, "must have shape"),
        ("Adam", "opt._accumulators['moment1']['other'] = w", KeyError, "no parameter named"),
        ("Adam", "opt._get_accumulator('beta1_pow_acc', w).fill_(0.1)", ValueError, "together"),
        ("Rprop", "opt.set_lr(0.01)", RuntimeError, "first step size"),
    ],
)
def test_an_edit_that_cannot_be_obeyed_is_refused_before_any_step(name, edit, error, message):
    network = model()
    optimizer = getattr(OURS, name)(0.05, parameters=groups_of(network, {}, {}))
    before = train(network, optimizer)
    loss_of(network).backward()
    with pytest.raises(error, match=message):
        exec(f"{edit}; opt.step()", {"opt": optimizer, "w": network[0].weight})
    assert (weights(network) == before).all()


def test_state_that_is_put_in_the_holder_is_loaded():
    def job(library):
        network = model()
        first = library.Momentum(0.05, parameters=network.parameters())
        train(network, first)
        with paddle.utils.unique_name.guard():
            second = library.Momentum(0.05, parameters=network.parameters())
            second._accumulators_holder = first.state_dict()
            return train(network, second)

    assert_same_run(job)


def test_lbfgs_refuses_what_it_cannot_obey():
    for group, options, message in [
        ({"max_iter": 3}, {}, "cannot obey"),
        ({"learning_rate": 0.5}, {}, "one rate"),
        ({}, CLIP, "no grad_clip"),
    ]:
        with pytest.raises(ValueError, match=message):
            OURS.LBFGS(parameters=groups_of(model(), group, {}), **options)


def test_a_base_whose_methods_would_be_hidden_is_refused():
    class Theirs(THEIRS.SGD):
        pass

    type("Right", (Theirs, OURS.SGD), {})
    with pytest.raises(TypeError, match="put Theirs first"):
        type("Wrong", (OURS.SGD, Theirs), {})


@pytest.mark.parametrize("name", OPTIONS)
def test_a_deep_copy_goes_on_alone_and_exactly(name):
    network = model("float32", attributes=True)
    groups = groups_of(network, {"learning_rate": 0.5}, {})
    optimizer = getattr(OURS, name)(0.01, parameters=groups, **OPTIONS[name])
    train(network, optimizer)
    other_network, other = copy.deepcopy((network, optimizer))
    assert (train(other_network, other) == train(network, optimizer)).all()


def test_a_pickled_optimizer_keeps_its_state():
    network = model()
    optimizer = OURS.Momentum(0.1, parameters=network.parameters())
    train(network, optimizer)
    other = pickle.loads(pickle.dumps(optimizer))
    for one, two in zip(optimizer.state_dict().values(), other.state_dict().values(), strict=True):
        assert_close(one.numpy(), two.numpy())
