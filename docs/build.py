"""Build the site. Any warning is an error."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parent
LANGUAGES = ("en", "zh_CN")


def _sphinx(folder: Path, output: str, *options: str) -> subprocess.Popen:
    # Sphinx does not know that pages depend on the extensions, so every build starts clean.
    shutil.rmtree(folder / output, ignore_errors=True)
    doctrees = folder / "doctrees" / output
    command = ["-m", "sphinx", "-Eq", "-d", doctrees, *options, DOCS, folder / output]
    return subprocess.Popen([sys.executable, *command])


def _finish(builds: list[subprocess.Popen]) -> None:
    statuses = [each.wait() for each in builds]
    if any(statuses):
        raise RuntimeError("Sphinx failed, for the reasons that it printed")


def site(folder: Path, languages: tuple[str, ...] = LANGUAGES) -> Path:
    """Write ``folder/html``, with a root page that leads to each language."""
    (folder / "html").mkdir(parents=True, exist_ok=True)
    shutil.copy(DOCS.parent / "locales/index.html", folder / "html")
    _finish([_sphinx(folder, f"html/{each}", "-W", "-D", f"language={each}") for each in languages])
    return folder / "html"


def template(folder: Path) -> Path:
    """Write ``folder/gettext/docs.pot``, which lists every message to translate."""
    _finish([_sphinx(folder, "gettext", "-b", "gettext")])
    return folder / "gettext/docs.pot"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("language", nargs="?", choices=LANGUAGES, help="by default, both")
    language = parser.parse_args().language
    print(site(DOCS / "_build", (language,) if language else LANGUAGES) / "index.html")
