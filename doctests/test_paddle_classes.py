"""The table on the page of ``oarlock.paddle``, held to the classes and to Paddle."""

import importlib
import inspect

import pytest

from doctests import formulas, front_classes, public

CLASSES = public.front_optimizers(public.PADDLE)


def each_of(names):
    return pytest.mark.parametrize("name", names, ids=lambda name: name.short)


def paddle():
    return importlib.import_module("paddle")


@each_of(CLASSES)
def test_it_names_the_class_that_takes_its_steps(name):
    assert front_classes.same_rule(name).value is name.value._core_type


@pytest.mark.peer
@each_of(CLASSES)
def test_it_has_the_arguments_of_its_namesake_in_order_and_then_the_options(name):
    ours, theirs = (
        [
            (each.name, each.kind, each.default)
            for each in inspect.signature(cls).parameters.values()
        ]
        for cls in (name.value, getattr(paddle().optimizer, name.short))
    )
    assert ours[: len(theirs)] == theirs
    for option, kind, _ in ours[len(theirs) :]:
        assert option in front_classes.options(name)
        assert kind is inspect.Parameter.KEYWORD_ONLY


@pytest.mark.peer
@each_of(formulas.executed(CLASSES))
def test_paddle_has_the_accumulators_in_the_table(name):
    options = {"amsgrad": True} if name.short in ("Adam", "AdamW") else {}
    weight = paddle().create_parameter([2], "float32")
    optimizer = getattr(paddle().optimizer, name.short)(0.1, parameters=[weight], **options)
    weight.sum().backward()
    optimizer.step()
    assert set(optimizer._accumulators) == set(front_classes.state_keys(name))
