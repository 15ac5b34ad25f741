"""The page of ``oarlock.torch``: its formulas and its table, held to the classes and to torch."""

import functools
import importlib
import inspect
import itertools
import re

import numpy as np
import pytest

from doctests import formulas, front_classes, public

CLASSES = public.front_optimizers(public.TORCH)
EXECUTED = formulas.executed(CLASSES)
#: Settings that the usual ones do not reach.
FURTHER = {
    "ASGD": {"lr": 0.1, "lambd": 0.2, "t0": 3},
    "Adafactor": {
        "lr": 0.5,
        "beta2_decay": -0.6,
        "eps": (1e-4, 2.0),
        "d": 1.1,
        "weight_decay": 0.1,
    },
    "SGD": {"lr": 0.1, "momentum": 0.8, "nesterov": True},
}
#: The symbol and the key of a state that never reaches the weights.
RESULTS = {"ASGD": ("a", "ax")}
# RMSprop uses its mean gradient only squared, so this one flip changes nothing.
SAME_MEANING = r"\alpha a - (1 - \alpha) g"


def each_of(names):
    return pytest.mark.parametrize("name", names, ids=lambda name: name.short)


def torch():
    return importlib.import_module("torch")


@functools.cache
def with_formula(name):
    """A class that says that its rule is another's, with that one's description before its own."""
    if not (same := front_classes.same_rule(name)):
        return name
    docstring = f"{same.docstring}\n\n{name.docstring}"
    return public.Name(name.path, type(name.short, (name.value,), {"__doc__": docstring}))


def run(name, keywords, weight, gradients):
    """Return the weights before and after each step, and the last state."""
    parameter = torch().tensor(weight, requires_grad=True)
    optimizer, weights = name.value([parameter], **keywords), [weight]
    if hasattr(optimizer, "train"):
        optimizer.train()
    for gradient in gradients:
        parameter.grad = torch().tensor(gradient)
        optimizer.step(lambda: 0.0)
        weights.append(parameter.detach().numpy().copy())
    return np.array(weights), optimizer.state[parameter]


def accepts(name, keywords):
    try:
        name.value([torch().zeros(2, 2)], **keywords)
    except ValueError:
        return False
    return True


def settings(name):
    found = [*formulas.settings(name), *filter(None, [FURTHER.get(name.short)])]
    accepted = [keywords for keywords in found if accepts(name, keywords)]
    assert len(accepted) > 1, "only the defaults are tried: add a setting to FURTHER"
    return accepted


def problems(name, formula):
    for keywords, scale in itertools.product(settings(name), formulas.SCALES):
        weight, gradients = formulas.inputs(scale)
        scope = formulas.scope_of(name, keywords)
        weights, state = run(name, keywords, weight, gradients)
        miss = formulas.first_miss(name, formula, scope, gradients, weights)
        if name.short in RESULTS and not miss:
            symbol, key = RESULTS[name.short]
            if not np.allclose(scope[symbol], state[key].numpy(), rtol=1e-12, atol=0):
                miss = f"{key} is off"
        if miss:
            yield f"{keywords}, gradients near {scale}: {miss}"


@each_of(EXECUTED)
def test_a_class_prints_its_formula_or_names_the_class_that_does(name):
    assert bool(formulas.printed(name)) != bool(front_classes.same_rule(name))


@pytest.mark.peer
@each_of(EXECUTED)
def test_the_code_does_what_its_formula_or_that_of_the_same_rule_prints(name):
    name = with_formula(name)
    assert not list(problems(name, formulas.printed(name)))


@pytest.mark.peer
@each_of([name for name in EXECUTED if formulas.printed(name)])
def test_flipping_any_one_sign_fails(name):
    formula = formulas.printed(name)
    for sign in re.finditer(r"(?<= )[-+](?= )", formula):
        flipped = formula[: sign.start()] + "+-"[sign[0] == "+"] + formula[sign.end() :]
        assert next(problems(name, flipped), None) or SAME_MEANING in flipped, flipped


@pytest.mark.peer
@each_of(CLASSES)
def test_it_has_the_arguments_of_its_namesake_and_the_options_in_the_table(name):
    assert front_classes.is_in_torch(name) == hasattr(torch().optim, name.short)
    if front_classes.is_in_torch(name):
        ours, theirs = (
            {word: each.default for word, each in inspect.signature(cls).parameters.items()}
            for cls in (name.value, getattr(torch().optim, name.short))
        )
        added = {option: ours[option] for option in front_classes.options(name)}
        assert ours == theirs | added


@pytest.mark.peer
@each_of(CLASSES)
def test_its_state_has_the_keys_in_the_table(name):
    options = {"amsgrad": True, "centered": True, "momentum": 0.5}
    keywords = {k: v for k, v in options.items() if k in inspect.signature(name.value).parameters}
    keys = set()
    for shape in [(2, 3)] if name.short == "Muon" else [(2, 3), (3,)]:
        keys |= run(name, keywords, np.ones(shape), np.ones((2, *shape)))[1].keys()
    assert keys == set(front_classes.state_keys(name))
