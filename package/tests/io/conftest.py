import pytest

from .launchers import VARIABLES


@pytest.fixture
def launch(monkeypatch):
    """Clear every launcher's variables, and give a function that sets those of one."""
    for names in (*VARIABLES.values(), ("NODE_RANK", "LOCAL_WORLD_SIZE")):
        for name in names:
            monkeypatch.delenv(name, raising=False)

    def launch(launcher, *values):
        for name, value in zip(VARIABLES[launcher], values, strict=True):
            monkeypatch.setenv(name, str(value))
        if launcher == "Lightning":
            monkeypatch.setenv("NODE_RANK", "0")

    return launch
