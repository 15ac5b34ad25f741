"""Compare the Chinese catalog with the English text."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from babel.messages.catalog import Catalog
from babel.messages.pofile import read_po

ROOT = Path(__file__).parents[1]
CATALOG = ROOT / "locales/zh_CN/LC_MESSAGES/docs.po"
HAN = re.compile(r"[\u4e00-\u9fff]")

_CODE = re.compile(r"``.+?``|(?::[\w:]+:|\{[\w:]+\})?`[^`]+`_{0,2}|\$[^$]+\$")
_REST_CODE = re.compile(r"``.+?``|:[\w:]+:`[^`]+`")
_OTHER_MARKUP = re.compile(r"\]\([^)]+\)|\*\*|\{\w*\}|https?://[\w./#?=%-]*\w")
# What reST allows around inline markup; a Han character or an opening bracket hides it.
_BEFORE = re.compile(r"[\s\-:/'\"<(\[{\u2014\u201c\u3001\u3002\uff08\uff0c\uff1a\uff1b]")
_AFTER = re.compile(
    r"[\s\-.,:;!?\\/'\")\]}>\u2014\u201d\u3001\u3002\uff09\uff0c\uff1a\uff1b\uff1f]"
)


def read(path: Path) -> Catalog:
    with path.open("rb") as file:
        return read_po(file, abort_invalid=True)


def _markup(text: str) -> Counter[str]:
    """Count the code, math, links and emphasis in a message; a link's label may be translated."""
    code = [re.sub(r"(?<!`)`[^`<]+ <([^`]+)>`", r"`<\1>`", span) for span in _CODE.findall(text)]
    rest = _CODE.sub("", text)
    return Counter([*code, *_OTHER_MARKUP.findall(rest), *re.findall("`", rest)])


def fault(english: str, chinese: str) -> str | None:
    """Say what is wrong with one translation, if anything."""
    want, got = _markup(english), _markup(chinese)
    if want != got:
        return f"markup lost {list(want - got)}, added {list(got - want)}"
    padded = f" {chinese} "
    for span in _REST_CODE.finditer(padded):
        if not (_BEFORE.match(padded[span.start() - 1]) and _AFTER.match(padded[span.end()])):
            return f"markup {span[0]} needs a space beside it"
    words = re.findall(r"(?<![\w.])[a-z]{2,} (?=[a-z]{2,})", _CODE.sub("", english))
    is_citation = re.search(r"\b(19|20)\d\d\b", english)
    if len(words) > 2 and not is_citation and not HAN.search(chinese):
        return "left in English"
    return None


def problems(template: Catalog, catalog: Catalog) -> Iterator[str]:
    """Yield a line for each missing, fuzzy, obsolete or markup-breaking entry."""
    for source in template:
        if not source.id:
            continue
        message = catalog.get(source.id)
        if message is None or not message.string:
            yield f"missing: {source.id}"
        elif message.fuzzy:
            yield f"fuzzy: {source.id}"
        elif found := fault(source.id, message.string):
            yield f"{found}: {source.id}"
    for message in (*catalog, *catalog.obsolete.values()):
        if message.id and message.id not in template:
            yield f"obsolete: {message.id}"
