"""A long run of AdamW on noisy gradients whose scales drift, to measure what storage costs."""

import numpy as np

import oarlock as ol

SIZE, STEPS = 8192, 3000


def gradients(sigma):
    """Yield gradients whose elements have log-normal scales, each with its own slow swing."""
    random = np.random.default_rng(0)
    scales, phases = random.lognormal(0, sigma, SIZE), random.uniform(0, 2 * np.pi, SIZE)
    means = 0.1 * random.standard_normal(SIZE)
    for step in range(STEPS):
        if step % 50 == 0:
            sizes = np.float32(1e-2 * scales * np.exp(np.sin(step / 300 + phases)))
        yield sizes * np.float32(means + random.standard_normal(SIZE, np.float32))


def run(sigma, **options):
    weight = np.zeros(SIZE, np.float32)
    optimizer = ol.optimizer.AdamW(1e-3, parameters=[weight], **options)
    for gradient in gradients(sigma):
        optimizer.apply_gradients([(weight, gradient)])
    return weight


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
