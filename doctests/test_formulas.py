import json
import re

import numpy as np
import pytest

from docs._ext import problems
from doctests import formulas, latex, public, schedules, trees

# RMSProp and Prodigy use only the size of a sum of gradients, so these flips change nothing.
SAME_MEANING = (r"\rho a - (1 - \rho) g", r"\beta_3 s - ")

EXECUTED = formulas.executed([*public.optimizers(), *public.schedulers()])
every_formula = pytest.mark.parametrize("name", EXECUTED, ids=lambda name: name.short)


def value_of(expression, **scope):
    latex.run(f"x = {expression}", scope)
    return scope["x"]


def is_caught(name, formula):
    return next(formulas.problems(name, formula), None) is not None


@every_formula
def test_the_code_does_what_the_formula_prints(name):
    assert formulas.printed(name)
    assert not list(formulas.problems(name, formulas.printed(name)))


@every_formula
def test_flipping_any_one_sign_fails(name):
    formula = formulas.printed(name)
    for sign in re.finditer(r"(?<= )[-+](?= )", formula):
        flipped = formula[: sign.start()] + "+-"[sign[0] == "+"] + formula[sign.end() :]
        assert is_caught(name, flipped) or any(each in flipped for each in SAME_MEANING), flipped


@pytest.mark.parametrize(
    "name", [n for n in EXECUTED if r"\epsilon" in formulas.printed(n)], ids=lambda n: n.short
)
def test_moving_or_dropping_an_epsilon_fails(name):
    formula = formulas.printed(name)
    moves = {r"} + \epsilon": r" + \epsilon}", r" + \epsilon}": r"} + \epsilon"}
    for old in re.finditer(r"\}? \+ \\epsilon\}?", formula):
        start = old.start()
        for right, wrong in (*moves.items(), (r"\epsilon", "0")):
            if right in old[0]:
                moved = formula[:start] + formula[start:].replace(right, wrong, 1)
                assert is_caught(name, moved), moved


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (r"1 - 2 a^2 + \frac{a}{2} b", 1 - 18 + 7.5),
        (r"-a^2", -9),
        (r"(a - 1) b / 4 - 1", 1.5),
        (r"\sqrt{a + 1} \max(a, b) |a - b|", 20),
        (r"\lfloor b / a \rfloor + \lceil b / a \rceil + b \bmod a", 5),
        (r"\prod_{i=1}^{a} (i + 1) + \prod_{i=1}^{0} i", 25),
        (r"\sum_i [b \ge m_i]", 2),
        (r"\begin{cases} 1 & a > b \\ 2 & \text{otherwise} \end{cases}", 2),
        (r"\operatorname{sum}(v) + \operatorname{mean}(v) \operatorname{ndim}(v)", 10.5),
        (r"\operatorname{rms}(v / v) + \min(a, \infty)", 4),
        (r"\lVert v \rVert \operatorname{sign}(a - b)", -5),
    ],
)
def test_latex_is_read_as_mathematics_is(expression, expected):
    assert value_of(expression, a=3, b=5, m=[1, 5, 9], v=np.array([3, 4])) == expected


@pytest.mark.parametrize("expression", ["a + z", r"\tan(a)", "a / a a", "a^12", "(a", "a +", "a_1"])
def test_an_undefined_symbol_or_unclear_latex_is_refused(expression):
    with pytest.raises(trees.FormulaError):
        value_of(expression, a=3)


def test_a_tree_means_the_same_after_a_trip_through_json():
    scope = {"m": [1, 5, 9], "b": 5}
    program = latex.parse(r"x = \begin{cases} \sum_i [b \ge m_i] & b > 0 \end{cases}", scope)
    trees.run(json.loads(json.dumps(program, allow_nan=False)), scope)
    assert scope["x"] == 2


def test_a_python_expression_is_read_as_python_reads_it():
    source = "-a**2 + min(a, 7 % 4, 2) / 4 - (1 - a) * 2"
    assert trees.evaluate(trees.from_python(source), {"a": 3}) == eval(source, {"a": 3})


def test_a_scheduler_without_a_line_is_called_as_in_its_example(monkeypatch):
    name = next(each for each in public.schedulers() if each.short == "StepDecay")
    monkeypatch.delitem(schedules.ARGUMENTS, name.short)
    assert schedules.lines(name)[0].startswith("learning_rate=")
    assert not list(formulas.problems(name, formulas.printed(name)))


@pytest.mark.parametrize("problem", problems.PROBLEMS, ids=lambda problem: problem.title)
def test_a_problem_has_the_gradient_of_its_loss_and_its_minima(problem):
    for x, y in np.random.default_rng(0).normal(size=(10, 2)):
        # A complex step differentiates without cancellation.
        slopes = [problem.loss_at(x + 1e-20j, y).imag, problem.loss_at(x, y + 1e-20j).imag]
        np.testing.assert_allclose(problem.gradient_at(x, y), np.multiply(slopes, 1e20), 1e-12)
    assert all(problem.loss_at(*point) == 0 for point in problem.minima)
