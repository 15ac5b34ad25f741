"""Read the built pages as a reader sees them, to catch what the sources cannot show."""

import doctest
import functools
import io
import re
import tokenize
from collections.abc import Iterable, Iterator
from pathlib import Path

from bs4 import BeautifulSoup, Tag

from doctests import examples

_RAW_MARKUP = re.compile(r"`|\*\*\S|:(?:math|class|meth|func|attr|mod|ref|doc):")
_ENGLISH_LABEL = re.compile(
    r"\b(Parameters|Returns|Raises|Examples|References|Notes|See Also|optional|default)\s*(:|$)"
)


def articles(site: Path) -> Iterator[tuple[str, Tag]]:
    """The main part of each page of one language, less the listings of the source code."""
    for path in sorted(site.rglob("*.html")):
        if "_modules" not in path.parts:
            page = BeautifulSoup(path.read_text("utf-8"), "html.parser")
            yield path.relative_to(site).as_posix(), page.main


def _steps(session: Iterable[doctest.Example]) -> str:
    """Spell out code and output without the comments, which translation may change."""
    steps = []
    for example in session:
        tokens = tokenize.generate_tokens(io.StringIO(example.source).readline)
        code = [token.string for token in tokens if token.type != tokenize.COMMENT]
        steps.append(f"\0{code}{example.want.split()}\0")
    return "".join(steps)


def unproved_blocks(article: Tag, sessions: Iterable[examples.Session]) -> Iterator[str]:
    """Yield each block of Python that is not a stretch of one of the given sessions."""
    proved = [_session_steps(session) for session in sessions]
    for block in article.select("pre"):
        text = block.get_text()
        classes = [name for parent in block.parents for name in parent.get("class", ())]
        languages = {name.removeprefix("highlight-") for name in classes}
        if languages & examples.PYTHON_LANGUAGES or examples.PYTHON_LINE.search(text):
            parts = doctest.DocTestParser().parse(text)
            loose = "".join(part for part in parts if isinstance(part, str)).strip()
            steps = _steps(part for part in parts if isinstance(part, doctest.Example))
            if loose or not any(steps in session for session in proved):
                yield text


@functools.cache
def _session_steps(session: examples.Session) -> str:
    return _steps(session.examples)


def _prose(article: Tag) -> Iterator[str]:
    for text in article.find_all(string=True):
        if not any(
            parent.name in ("code", "pre", "script", "style", "svg")
            or {"math", "sig"} & set(parent.get("class", ()))
            for parent in text.parents
        ):
            yield str(text)


def raw_markup(article: Tag) -> list[str]:
    """The text in which markup shows, because it was not parsed."""
    return [text for text in _prose(article) if _RAW_MARKUP.search(text)]


def english_labels(article: Tag) -> list[str]:
    """The docstring labels that a Chinese page still shows in English."""
    return [text for text in _prose(article) if _ENGLISH_LABEL.match(text.strip())]
