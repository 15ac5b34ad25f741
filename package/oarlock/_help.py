"""Print the reference at the prompt, in English or from the site's Chinese catalog."""

import functools
import inspect
import json
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

from oarlock import _docstrings

__all__ = ["help"]

Translate = Callable[[str], str]

_CATALOG = "locales/zh_CN/LC_MESSAGES/docs.po"
_MESSAGE = re.compile(r'^(#, fuzzy.*\n)?msgid ((?:".*"\n)+)msgstr ((?:".*"\n)+)', re.MULTILINE)
_PARAGRAPH = re.compile(r"^( *(?:[-*] )?)(\S.*(?:\n(?! *[-*] ) *\S.*)*)", re.MULTILINE)


def _catalog() -> Path:
    """Return the catalog, which a wheel holds inside the package and a checkout at its root."""
    package = Path(__file__).resolve().parent
    installed = package / _CATALOG
    return installed if installed.exists() else package.parent.parent / _CATALOG


@functools.cache
def _chinese() -> dict[str, str]:
    def unquote(lines: str) -> str:
        return " ".join("".join(map(json.loads, lines.splitlines())).split())

    _header, *messages = _MESSAGE.findall(_catalog().read_text("utf-8"))
    return {unquote(key): unquote(text) for fuzzy, key, text in messages if not fuzzy}


def _in_chinese(text: str) -> str:
    return _chinese().get(" ".join(text.split())) or text


def _prose(text: str, translate: Translate) -> str:
    """Translate each paragraph, and drop the markup that only a page needs."""
    text = _PARAGRAPH.sub(lambda found: found[1] + translate(found[2]), text)
    text = re.sub(r":\w+:`(?:~[\w.]+\.)?([^`]+?)(?: <[^`]+>)?`", r"\1", text)
    return re.sub(r"``|\\ |^\.\. math:: ?", "", text, flags=re.MULTILINE)


def _blocks(text: str, translate: Translate) -> Iterator[str]:
    for block in text.split("\n\n"):
        if block.startswith(">>>"):
            yield re.sub(r"(?<= # ).*", lambda comment: translate(comment[0]), block)
        else:
            yield _prose(block, translate)


def _entries(title: str, text: str, translate: Translate) -> Iterator[str]:
    for entry in _docstrings.entries(title, text):
        kind = _docstrings.translate_type(entry.type, translate)
        if entry.optional:
            kind = translate(_docstrings.OPTIONAL).format(type=kind)
        elif entry.default:
            kind = translate(_docstrings.DEFAULT).format(type=kind, value=entry.default)
        yield f"{entry.name} : {kind}" if entry.name else kind
        yield textwrap.indent(_prose(entry.description, translate), "    ")


def _heading(value: object) -> str:
    name = getattr(value, "__qualname__", getattr(value, "__name__", "property"))
    if not callable(value):
        return name
    signature = inspect.signature(value)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return f"{name}{inspect.Signature([each for each in bare if each.name != 'self'])}"


def _sections(value: object, translate: Translate) -> Iterator[tuple[str, str]]:
    for title, text in _docstrings.sections(inspect.getdoc(value) or "").items():
        if title in _docstrings.ENTRY_SECTIONS:
            yield title, "\n".join(_entries(title, text, translate))
        else:
            yield title, "\n\n".join(filter(None, _blocks(text, translate)))
    if inspect.ismodule(value) or inspect.isclass(value):
        names = getattr(value, "__all__", None) or _docstrings.members(value)
        lines = (
            f"{name}\n    {_prose(_docstrings.summary(docstring), translate)}"
            for name in names
            if (docstring := inspect.getdoc(getattr(value, name)))
        )
        yield _docstrings.MEMBERS, "\n".join(lines)


def help(obj: object, lang: str = "en") -> None:
    """Print the reference of a module, class, function or method, in English or Chinese.

    Parameters
    ----------
    obj : object
        What to describe. An instance stands for its class.
    lang : str, default "en"
        The language: ``"en"`` or ``"zh"``.

    Examples
    --------
    >>> import contextlib, io
    >>> import oarlock as ol
    >>> with contextlib.redirect_stdout(io.StringIO()) as page:
    ...     ol.help(ol.help, lang="zh")
    >>> page.getvalue().splitlines()[0], page.getvalue().isascii()
    ("help(obj, lang='en')", False)
    """
    if lang not in ("en", "zh"):
        raise ValueError(f"lang must be 'en' or 'zh', got {lang!r}")
    if isinstance(obj, str):
        raise TypeError(
            f"obj must be the object itself, such as oarlock.seed, not the name {obj!r}"
        )
    if not (inspect.ismodule(obj) or inspect.isroutine(obj) or isinstance(obj, type | property)):
        obj = type(obj)
    translate: Translate = str if lang == "en" else _in_chinese
    parts = [_heading(obj)]
    for title, text in _sections(obj, translate):
        if text:
            parts.append(f"{translate(title)}\n{textwrap.indent(text, '    ')}" if title else text)
    print(*parts, sep="\n\n")
