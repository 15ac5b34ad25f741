from types import SimpleNamespace

import pytest

from oarlock._runtime import devices
from tests.ptx.compiling import CAPABILITIES


@pytest.fixture(autouse=True)
def _no_driver(monkeypatch):
    devices.cuda()
    device = SimpleNamespace(compute_capability=CAPABILITIES[0])
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: device)
