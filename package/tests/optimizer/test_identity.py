"""An optimizer's state says whose it is."""

import io

import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer import LBFGS, Adam, AdamW, Lamb, Momentum, Muon, Rprop
from tests.optimizer.common import OPTIMIZERS, assert_identical, each_optimizer, normal, train


def stepped(cls, **options):
    weights = normal([(3, 2), (4,)], 0)
    optimizer = cls(0.01, parameters=weights, **options)
    train(optimizer, weights, [0])
    return optimizer


def through_a_file(state):
    ol.save(state, file := io.BytesIO())
    return ol.load(io.BytesIO(file.getvalue()))


@each_optimizer
def test_no_other_kind_takes_it_and_its_own_does_with_no_warning(cls):
    state = through_a_file(stepped(cls).state_dict())
    for other in {*OPTIMIZERS, LBFGS} - ({Adam, AdamW} if issubclass(cls, Adam) else {cls}):
        optimizer = other(0.5, parameters=[ol.Parameter(w) for w in normal([(3, 2), (4,)], 0)])
        before = optimizer.state_dict()
        with pytest.raises(ValueError, match=f"saved by {state['kind']}"):
            optimizer.set_state_dict(state)
        assert_identical(optimizer.state_dict(), before)
    stepped(cls).set_state_dict(state)


def test_adam_adamw_and_a_subclass_with_their_rule_are_one_kind():
    class Logged(AdamW):
        def step(self):
            super().step()

    state = stepped(Adam).state_dict()
    for cls in AdamW, Logged:
        optimizer = cls(parameters=normal([(3, 2), (4,)], 0), weight_decay=0.0)
        optimizer.set_state_dict(state)
        assert_identical(optimizer.state_dict()["state"], state["state"])


def test_a_subclass_with_its_own_rule_is_another_kind():
    class Signed(Momentum):
        @staticmethod
        def rule(param, grad, state, coefficients):
            return param - np.sign(grad), state

    with pytest.raises(ValueError, match="saved by Momentum"):
        stepped(Signed).set_state_dict(stepped(Momentum).state_dict())


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (AdamW, {"beta2": 0.95}, "beta2 was 0.95 and is 0.999$"),
        (AdamW, {"apply_decay_param_fun": None, "weight_decay": 0.5}, "weight_decay was 0.5"),
        (AdamW, {"lr_ratio": lambda _: 0.5}, "multiplier was 0.5 and is 1.0"),
        (Adam, {"weight_decay": ol.regularizer.L1Decay(0.5)}, "weight_decay was L1Decay"),
        (Adam, {"grad_clip": ol.nn.ClipGradByGlobalNorm(2)}, r"GlobalNorm\(2.0\) and is None"),
        (Momentum, {"use_nesterov": True}, "use_nesterov was True"),
        (Lamb, {"lamb_weight_decay": 0.5}, "lamb_weight_decay was 0.5"),
        (Muon, {"ns_dtype": "float32"}, "ns_dtype was float32"),
        (Rprop, {"etas": (0.25, 2)}, r"etas was \[0.25, 2.0\]"),
    ],
)
def test_a_setting_that_differs_is_named_and_the_optimizers_own_is_kept(cls, options, message):
    state, optimizer = through_a_file(stepped(cls, **options).state_dict()), stepped(cls)
    own = optimizer.state_dict()["settings"]
    with pytest.warns(UserWarning, match=message) as caught:
        optimizer.set_state_dict(state)
    assert caught[0].filename == __file__
    assert optimizer.state_dict()["settings"] == own
    assert_identical(optimizer.state_dict()["state"], state["state"])


def test_a_parameter_that_has_changed_its_group_is_noticed():
    def build(first, second):
        weights = {"a": np.ones(1), "b": np.ones(1)}
        groups = [{"params": [(first, weights[first])], "weight_decay": 0.0}]
        return AdamW(parameters=[*groups, {"params": [(second, weights[second])]}])

    with pytest.warns(UserWarning, match="weight_decay"):
        build("a", "b").set_state_dict(build("b", "a").state_dict())


def test_where_the_warning_is_an_error_nothing_changes():
    optimizer = AdamW(0.5, parameters=normal([(3, 2), (4,)], 0))
    before = optimizer.state_dict()
    with pytest.raises(UserWarning):  # pytest makes every warning an error
        optimizer.set_state_dict(stepped(AdamW, beta1=0.5).state_dict())
    assert_identical(optimizer.state_dict(), before)


def test_a_torch_state_that_repeats_a_name_loads_only_by_position():
    group = {"lr": 0.1, "params": [0, 1], "param_names": ["weight", "weight"]}
    state = {"state": {}, "param_groups": [group]}
    weights = {"weight": np.zeros(2), "head": np.zeros(2)}
    with pytest.raises(ValueError, match="several parameters the same name"):
        Adam(parameters=weights).set_state_dict(state)
    unnamed = Adam(parameters=list(weights.values()))
    unnamed.set_state_dict(state)
    assert unnamed.get_lr() == 0.1
