"""The arguments with which each scheduler is drawn and its formula is checked."""

import ast
import doctest
import inspect
from typing import Any

from doctests import public

EPOCHS = 100

# The first line of each is drawn; the others reach the rest of its formula, or offer other
# functions. A scheduler that is not listed is called as in its docstring's example.
ARGUMENTS = {
    "CosineAnnealingDecay": [
        "learning_rate=0.1, T_max=100",
        "learning_rate=0.1, T_max=30, eta_min=0.01",
    ],
    "CosineAnnealingWarmRestarts": [
        "learning_rate=0.1, T_0=15, T_mult=2",
        "learning_rate=0.1, T_0=7, T_mult=3, eta_min=0.01",
        "learning_rate=0.1, T_0=15, eta_min=0.01",
    ],
    "CyclicLR": [
        # The picture starts from the one mode in which every control can move.
        "base_learning_rate=0.01, max_learning_rate=0.1, step_size_up=10, step_size_down=15, "
        "mode='exp_range'",
        "base_learning_rate=0.01, max_learning_rate=0.1, step_size_up=10, step_size_down=15",
        "base_learning_rate=0.01, max_learning_rate=0.1, step_size_up=8, step_size_down=3, "
        "mode='triangular2'",
        "base_learning_rate=0.01, max_learning_rate=0.1, step_size_up=8, step_size_down=3, "
        "mode='exp_range', exp_gamma=0.97",
    ],
    "ExponentialDecay": ["learning_rate=0.1, gamma=0.96"],
    "InverseTimeDecay": ["learning_rate=0.1, gamma=0.1"],
    "LambdaDecay": [
        "learning_rate=0.1, lr_lambda=lambda t: min(1, (100 - t) / 30)",
        "learning_rate=0.1, lr_lambda=lambda t: 0.95**t",
        "learning_rate=0.1, lr_lambda=lambda t: min(t / 10, (100 - t) / 90)",
    ],
    "LinearLR": [
        "learning_rate=0.1, total_steps=60",
        "learning_rate=0.1, total_steps=60, start_factor=0.9, end_factor=0.2",
    ],
    "LinearWarmup": ["learning_rate=0.1, warmup_steps=20, start_lr=0.01, end_lr=0.1"],
    "MultiStepDecay": ["learning_rate=0.1, milestones=[50, 80], gamma=0.3"],
    "MultiplicativeDecay": [
        "learning_rate=0.1, lr_lambda=lambda t: 1 - t / 1000",
        "learning_rate=0.1, lr_lambda=lambda t: 0.95",
        "learning_rate=0.1, lr_lambda=lambda t: t / (t + 1)",
    ],
    "NaturalExpDecay": ["learning_rate=0.1, gamma=0.03"],
    "NoamDecay": ["d_model=16, warmup_steps=10", "d_model=64, warmup_steps=9, learning_rate=2.0"],
    "OneCycleLR": [
        "max_learning_rate=0.1, total_steps=100",
        "max_learning_rate=0.1, total_steps=70, divide_factor=5, phase_pct=0.45",
    ],
    "PiecewiseDecay": ["boundaries=[20, 50, 80], values=[0.05, 0.1, 0.04, 0.01]"],
    "PolynomialDecay": [
        "learning_rate=0.1, decay_steps=80, end_lr=0.01, power=2",
        "learning_rate=0.1, decay_steps=30, power=0.5, cycle=True",
    ],
    "ReduceOnPlateau": ["learning_rate=0.1, factor=0.5, patience=15"],
    "StepDecay": ["learning_rate=0.1, step_size=25, gamma=0.5"],
}


def _example_line(name: public.Name) -> str:
    examples = doctest.DocTestParser().get_examples(name.docstring)
    call = next(
        node
        for node in ast.walk(ast.parse("".join(each.source for each in examples)))
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(name.short)
    )
    named = {keyword.arg: keyword.value for keyword in call.keywords}
    bound = inspect.signature(name.value).bind(*call.args, **named)
    return ", ".join(f"{word}={ast.unparse(node)}" for word, node in bound.arguments.items())


def lines(name: public.Name) -> list[str]:
    """The scheduler's lines of arguments."""
    return ARGUMENTS.get(name.short) or [_example_line(name)]


def keywords(arguments: str) -> dict[str, Any]:
    return eval(f"dict({arguments})")


def follows_a_metric(name: public.Name) -> bool:
    return "metrics" in inspect.signature(name.value.step).parameters


def rates(name: public.Name, arguments: str) -> list[float]:
    """The rate of each epoch, from the real scheduler; a metric stops improving at epoch 30."""
    scheduler, found = name.value(**keywords(arguments)), []
    for epoch in range(EPOCHS):
        found.append(scheduler())
        scheduler.step(*[max(30.0 - epoch, 1.0)] * follows_a_metric(name))
    return found
