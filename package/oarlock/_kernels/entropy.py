"""Cross-entropy of a small batch on the CPU, where a dozen NumPy calls would cost far more."""

import math

from oarlock._dtypes import Array
from oarlock._runtime.compiler import kernel


@kernel
def total(scores: Array, labels: Array, ignored: int) -> tuple[float, int]:
    """Return the sum of the losses and the number of rows that count, or -1 for a bad label."""
    result, count = 0.0, 0
    for i in range(len(labels)):
        if labels[i] == ignored:
            continue
        if not 0 <= labels[i] < scores.shape[1]:
            return 0.0, -1
        top, powers = scores[i, 0], 0.0
        for j in range(scores.shape[1]):
            top = max(top, scores[i, j])
        for j in range(scores.shape[1]):
            powers += math.exp(scores[i, j] - top)
        result += math.log(powers) - (scores[i, labels[i]] - top)
        count += 1
    return result, count


@kernel
def gradient(
    scores: Array, labels: Array, ignored: int, scale: float, mean: bool, out: Array
) -> None:
    """Write ``scale`` times the gradient of the sum, or of the mean, into ``out``."""
    if mean:
        count = 0
        for label in labels:
            count += label != ignored
        scale /= max(count, 1)
    for i in range(len(labels)):
        top, powers = scores[i, 0], 0.0
        for j in range(scores.shape[1]):
            top = max(top, scores[i, j])
        for j in range(scores.shape[1]):
            out[i, j] = math.exp(scores[i, j] - top)
            powers += out[i, j]
        share = 1 / powers
        for j in range(scores.shape[1]):
            slope = out[i, j] * share - (j == labels[i])
            out[i, j] = 0.0 if labels[i] == ignored else slope * scale
