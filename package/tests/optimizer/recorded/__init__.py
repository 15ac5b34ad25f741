"""Numbers recorded from Paddle 3.3.1, PyTorch 2.13 and optax 0.2.9 by the scripts beside them."""

from functools import cache
from pathlib import Path

import numpy as np

from tests.optimizer import reference

NOT_RECORDED = {
    "AdamW-lr_ratio": "Paddle refuses lr_ratio on the CPU",
    "Momentum-rescale": "Paddle ignores rescale_grad on the CPU",
} | {
    case.id: "peers/test_newer_rules.py runs the peer itself"
    for case in reference.CASES
    if case.optimizer in ("Adafactor", "Prodigy", "ScheduleFreeAdamW")
}

ROSENBROCK_START = (-1.2, 1.0, -0.5, 0.8)
LBFGS_STEPS = 4
_WOLFE = {"line_search_fn": "strong_wolfe", "max_iter": 3, "max_eval": 50}
LBFGS_CASES = {
    "LBFGS-fixed_step": {"learning_rate": 0.1, "max_iter": 3},
    "LBFGS-max_eval": {"learning_rate": 0.1, "max_eval": 2},
    "LBFGS-strong_wolfe": _WOLFE,
    "LBFGS-short_history": {**_WOLFE, "history_size": 2},
}


def accuracy(case):
    """Return the ``update_error`` that a case's recording may have against exact arithmetic."""
    if case.optimizer in ("Lion", "Muon"):
        return 1e-13
    # Paddle passes options to its float64 kernels as float32, which is good to 6e-8. These two
    # subtract the rounded 0.999 from 1 without that cancelling, so the error grows 500 times.
    return 3e-5 if case.optimizer in ("RAdam", "Lamb") else 5e-7


@cache
def recordings(name="optimizers"):
    """Return the arrays of one recording, by case id.

    An optimizer's array holds a flattened trajectory for each of ``reference.SCALES``. An LBFGS
    array holds the point on Rosenbrock's function after each call of ``step``.
    """
    with np.load(Path(__file__).with_name(f"{name}.npz")) as file:
        return dict(file)
