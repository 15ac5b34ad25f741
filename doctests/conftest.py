import os
from pathlib import Path

import pytest

from docs import build

# Numba's simulator runs the examples that say place="gpu". Set this to 0 to use a card.
os.environ.setdefault("NUMBA_ENABLE_CUDASIM", "1")

# The browser tests need Chromium, so they run only when they are named.
collect_ignore = ["browser"]


@pytest.fixture(scope="session")
def site(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Both languages, built afresh so that no stale page can pass."""
    return build.site(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="session")
def articles(site: Path) -> dict[str, dict]:
    """The main part of every page, by language and path."""
    from doctests import pages  # it imports the package, so only after the simulator is chosen

    return {language: dict(pages.articles(site / language)) for language in build.LANGUAGES}


@pytest.fixture(scope="session")
def template(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Every English message, extracted afresh."""
    return build.template(tmp_path_factory.mktemp("template"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A gate that is skipped has failed: otherwise an example could be shown and never run."""
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"no gate may be skipped: {report.longrepr}"
    return report
