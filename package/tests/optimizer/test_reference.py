"""The plain references agree with the peers, and their cases can tell options apart."""

import numpy as np
import pytest

from tests.optimizer import recorded, reference

RECORDED = [case for case in reference.CASES if case.id not in recorded.NOT_RECORDED]
VARIANTS = [case for case in reference.CASES if not case.id.endswith("-default")]


def path(case, scale):
    return reference.flatten(reference.trajectory(case, scale))


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case.id)
def test_the_reference_follows_the_peer(case):
    for scale, peer in zip(reference.SCALES, recorded.recordings()[case.id], strict=True):
        assert reference.update_error(peer, path(case, scale)) <= recorded.accuracy(case)


@pytest.mark.parametrize("case", VARIANTS, ids=lambda case: case.id)
def test_ignoring_the_options_of_a_case_would_be_noticed(case):
    plain = case._replace(options={"learning_rate": 0.1})
    errors = [reference.update_error(path(plain, s), path(case, s)) for s in reference.SCALES]
    assert max(errors) > 1e-3


def test_every_recording_belongs_to_a_case():
    assert recorded.recordings().keys() == {c.id for c in RECORDED} | recorded.LBFGS_CASES.keys()


@pytest.mark.parametrize("name", recorded.LBFGS_CASES)
def test_each_recorded_lbfgs_step_descends_rosenbrocks_function(name):
    x = np.vstack([recorded.ROSENBROCK_START, recorded.recordings()[name]]).T
    losses = np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2, axis=0)
    assert np.all(np.diff(losses) < 0)
