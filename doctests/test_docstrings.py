import re

import pytest

from doctests import docstrings, public
from oarlock import _docstrings

every_name = pytest.mark.parametrize("name", public.documented(), ids=lambda name: name.path)

GOOD = """Scale a value.

Parameters
----------
x : float
    The value.
factor : float, default 2.0
    The factor.
name : str, optional
    A label.

Examples
--------
>>> scale(1.0)
2.0
"""


def planted(docstring):
    def scale(x, factor=2.0, name=None): ...

    scale.__doc__ = docstring
    return public.Name("planted.scale", scale)


@every_name
def test_public_name_has_a_checked_example(name):
    assert docstrings.has_checked_example(name)


@every_name
def test_parameters_agree_with_the_signature(name):
    assert not list(docstrings.signature_problems(name))


def test_a_name_exported_twice_is_listed_once_under_its_shortest_path():
    paths = {name.path for name in public.names()}
    assert "oarlock.random.seed" in public.exports()
    assert paths & {"oarlock.seed", "oarlock.random.seed"} == {"oarlock.seed"}


def test_a_sound_docstring_passes():
    assert docstrings.has_checked_example(planted(GOOD))
    assert not list(docstrings.signature_problems(planted(GOOD)))


@pytest.mark.parametrize("example", ["", ">>> scale(1.0)\n", ">>> 1 + 1\n2\n"])
def test_an_absent_silent_or_unrelated_example_fails(example):
    assert not docstrings.has_checked_example(planted(GOOD.partition(">>>")[0] + example))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("default 2.0", "default 3.0"),
        (", default 2.0", ""),
        (", default 2.0", ", optional"),
        (", optional", ""),
        ("x : float", "x : float, default 1.0"),
        ("x : float", "y : float"),
        ("x : float\n    The value.\n", ""),
        ("    The factor.\n", ""),
        ("A label.", "A label.\nextra : int\n    Not in the signature."),
    ],
)
def test_a_parameter_list_that_disagrees_fails(right, wrong):
    assert list(docstrings.signature_problems(planted(GOOD.replace(right, wrong))))


def test_each_optimizer_has_an_example_of_its_own():
    examples = [
        _docstrings.sections(name.docstring)["Examples"].replace(name.short, "")
        for name in public.optimizers()
    ]
    code = [tuple(re.findall(r">>> .*", example)) for example in examples]
    assert len(set(code)) == len(code)
