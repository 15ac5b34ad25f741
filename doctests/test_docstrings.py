import inspect
import pickle
import re

import pytest

import oarlock as ol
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


def planted_method(docstring, wrap=lambda function: function):
    owner = type("Planted", (), {"scale": wrap(planted(docstring).value)})
    (member,) = public.members(public.Name("planted.Planted", owner))
    return member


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


def test_a_method_that_documents_its_own_instance_fails():
    without_x = GOOD.replace("x : float\n    The value.\n", "")
    assert list(docstrings.signature_problems(planted_method(GOOD)))
    assert not list(docstrings.signature_problems(planted_method(without_x)))


def test_a_static_method_documents_its_first_parameter():
    assert not list(docstrings.signature_problems(planted_method(GOOD, staticmethod)))


@pytest.mark.parametrize("short", sorted(set(ol.__all__) & set(vars(ol.Tensor))))
def test_a_function_that_is_also_a_method_shows_x_only_as_a_function(short):
    function, method = getattr(ol, short), getattr(ol.Tensor, short)
    x, *rest = docstrings.parameters(public.Name(short, function))
    assert x.name == "x"
    assert docstrings.parameters(public.Name(short, method)) == rest
    assert "x" not in inspect.signature(method).parameters
    assert "``x``" not in method.__doc__
    assert pickle.loads(pickle.dumps(method)) is method


def test_matmul_with_flatten_names_the_dtypes_that_it_takes():
    description = _docstrings.sections(inspect.getdoc(ol.matmul_with_flatten))[""]
    (listed,) = re.findall(r"The dtype of a factor may be (.*?)\.", " ".join(description.split()))

    def is_taken(dtype):
        factor = ol.ones([1, 1], dtype)
        try:
            return ol.matmul_with_flatten(factor, factor).dtype == dtype
        except TypeError:
            return False

    dtypes = ["float64", "float32", "float16", "bfloat16", "int64", "int32", "bool"]
    assert re.split(", | or ", listed) == list(filter(is_taken, dtypes))


def test_matmul_with_flatten_links_to_the_gradient_check():
    assert ":doc:`/guides/gradient_check`" in ol.matmul_with_flatten.__doc__
    assert ":func:`~oarlock.testing.check_grad`" in ol.matmul_with_flatten.__doc__


def test_stop_gradient_says_where_it_is_stored_and_links_to_the_ir():
    paragraphs = ol.Tensor.stop_gradient.__doc__.split("\n\n")
    (storage,) = [text for text in paragraphs if "stored" in text]
    assert ":mod:`oarlock.ir`" in storage
    assert ":class:`~oarlock.ir.Operation`" in storage


def test_each_optimizer_has_an_example_of_its_own():
    examples = [
        _docstrings.sections(name.docstring)["Examples"].replace(name.short, "")
        for name in public.optimizers()
    ]
    code = [tuple(re.findall(r">>> .*", example)) for example in examples]
    assert len(set(code)) == len(code)
