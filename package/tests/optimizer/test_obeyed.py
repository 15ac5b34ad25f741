"""What a caller asks for is obeyed or refused, and never does nothing in silence."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer import LBFGS, SGD, Adam, AdamW, Lamb
from tests.optimizer.common import assert_identical, each_element_wise, normal, train


def test_an_optimizer_without_parameters_does_not_adopt_the_arrays_it_is_shown():
    weight = np.ones(2)
    with pytest.raises(ValueError, match="pass parameters="):
        Adam(0.1).apply_gradients([(weight, weight)])
    assert weight.tolist() == [1, 1]


def test_once_minimize_has_chosen_them_a_copy_is_refused():
    weight, optimizer = ol.Parameter([1.0]), SGD(0.25)
    optimizer.minimize(weight.sum(), parameters=[weight])
    optimizer.apply_gradients([(weight, [1.0])])
    with pytest.raises(ValueError, match="not among"):
        optimizer.apply_gradients([(ol.Parameter([1.0]), [1.0])])
    assert weight.tolist() == [0.5]


@pytest.mark.parametrize("make", [zip, lambda *lists: (pair for pair in zip(*lists, strict=True))])
def test_a_used_up_iterator_is_refused(make):
    weight = np.ones(1)
    optimizer, pairs = SGD(0.25, [weight]), make([weight], [[1.0]])
    optimizer.apply_gradients(pairs)
    with pytest.raises(ValueError, match="used up"):
        optimizer.apply_gradients(pairs)


def test_minimizing_a_loss_of_other_parameters_is_refused():
    used, other = ol.Parameter([1.0]), ol.Parameter([1.0])
    with pytest.raises(ValueError, match="another copy"):
        SGD(0.1, [other]).minimize(used.sum())
    with ol.static.program_guard(ol.static.Program()), pytest.raises(ValueError, match="copy"):
        SGD(0.1, [other]).minimize(used.sum())


def test_a_decay_filter_that_matches_nothing_says_so():
    with pytest.warns(UserWarning, match="matched no parameter.*'w'") as caught:
        AdamW(parameters={"w": np.ones(1)}, apply_decay_param_fun=lambda name: name == "fc.w_0")
    assert caught[0].filename == __file__


@pytest.mark.parametrize("decay", [0, 0.0, 0.5])
def test_a_groups_weight_decay_is_lambs_own(decay):
    results = []
    for key in "weight_decay", "lamb_weight_decay":
        weights = normal([(5,)], 0)
        results.append(train(Lamb(0.1, parameters=[{"params": weights, key: decay}]), weights))
    assert_identical(*results)


def test_a_group_may_not_give_lamb_two_decays():
    with pytest.raises(ValueError, match="both"):
        Lamb(parameters=[{"params": np.ones(1), "weight_decay": 0.0, "lamb_weight_decay": 0.5}])


@pytest.mark.parametrize("option", ["lazy_mode", "use_lowprecision_moment"])
def test_a_group_may_not_give_lbfgs_an_option_that_it_lacks(option):
    with pytest.raises(ValueError, match=option):
        LBFGS(parameters=[{"params": ol.Parameter([1.0]), option: True}])


@each_element_wise
@pytest.mark.parametrize("lazy", [True, False])
def test_clearing_a_sparse_gradient_to_zero_keeps_it_sparse(cls, lazy):
    def run(set_to_zero):
        ol.seed(0)
        table = ol.nn.Embedding(4, 2, sparse=True)
        optimizer, seen = cls(0.1, parameters=table.parameters(), lazy_mode=lazy), []
        for row in 0, 1, 2:
            table([row]).sum().backward()
            optimizer.step()
            optimizer.clear_grad(set_to_zero)
            seen.append(table.weight.numpy())
        return seen

    seen = run(True)
    assert_identical(seen, run(False))
    assert not lazy or seen[0][0].tolist() == seen[2][0].tolist()
