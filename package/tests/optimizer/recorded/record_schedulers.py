"""Record the schedulers' cases from Paddle 3.3.1 into ``schedulers.npz``.

Run ``python -m tests.optimizer.recorded.record_schedulers`` from ``package/``.
"""

from pathlib import Path

import numpy as np
from paddle.optimizer import lr

from tests.optimizer.lr import reference


def main():
    curves = {}
    for case in reference.CASES:
        scheduler = case.build(lr)
        # Past its end, Paddle's OneCycleLR turns back up or goes below zero, and then raises.
        count = scheduler.total_steps if case.id.startswith("OneCycleLR") else reference.EPOCHS
        curves[case.id] = reference.stepped(scheduler, count)
    for name, arguments in reference.PLATEAUS.items():
        curves[name] = reference.fed(lr.ReduceOnPlateau(*arguments), reference.METRICS)
    np.savez_compressed(Path(__file__).with_name("schedulers.npz"), **curves)


if __name__ == "__main__":
    main()
