"""Keep the Chinese catalog in step with the English text.

`todo` and `show` print lines of `KEY English`; `merge` reads lines of `KEY Chinese`. A key is a
hash of the English, so several translators can each work on a part, in a file of their own.
"""

import argparse
import hashlib
import subprocess
import sys
from pathlib import Path

from babel.messages.catalog import Catalog, Message
from babel.messages.pofile import write_po

from docs import build
from doctests import translations

BUILD = build.DOCS / "_build"


def _key(message: Message) -> str:
    return hashlib.sha256(message.id.encode()).hexdigest()[:8]


def _messages(catalog: Catalog) -> list[Message]:
    return [message for message in catalog if message.id]


def _needs_work(message: Message) -> bool:
    return bool(
        not message.string or message.fuzzy or translations.fault(message.id, message.string)
    )


def _save(catalog: Catalog) -> None:
    # Without comments and dates, the file changes only where a message does.
    for message in _messages(catalog):
        message.auto_comments.clear()
        message.flags &= {"fuzzy"}
    with translations.CATALOG.open("wb") as file:
        write_po(file, catalog, width=0, no_location=True, ignore_obsolete=True)


def _part(catalog: Catalog, part: str) -> list[Message]:
    """The K-th of N runs of neighbouring messages, which hold about as much English each."""
    number, count = map(int, part.split("/"))
    total = sum(len(message.id) for message in _messages(catalog))
    chosen, seen = [], 0
    for message in _messages(catalog):
        if seen * count // total == number - 1:
            chosen.append(message)
        seen += len(message.id)
    return chosen


def update() -> None:
    """Add new English to the catalog and drop what is gone; reworded entries become fuzzy."""
    before = translations.read(translations.CATALOG)
    command = ["update", "-p", build.template(BUILD).parent, "-d", build.DOCS.parent / "locales"]
    subprocess.run(
        [sys.executable, "-m", "sphinx_intl", *command, "-l", "zh_CN"],
        check=True,
        stdout=sys.stderr,
    )
    catalog = translations.read(translations.CATALOG)
    catalog.creation_date = before.creation_date
    _save(catalog)
    todo()


def todo(part: str = "1/1") -> None:
    """List the entries that are missing, fuzzy or broken."""
    left = list(filter(_needs_work, _part(translations.read(translations.CATALOG), part)))
    for message in left:
        print(_key(message), message.id)
    print(f"{len(left)} entries need work", file=sys.stderr)


def show(part: str = "1/1") -> None:
    """List every entry with its translation, for review."""
    for message in _part(translations.read(translations.CATALOG), part):
        print(f"{_key(message)} {message.id}\n{'':8} {message.string}")


def merge(*files: str) -> None:
    """Put the sound translations into the catalog, and name each line that is refused."""
    catalog = translations.read(translations.CATALOG)
    by_key = {_key(message): message for message in _messages(catalog)}
    refused = []
    for file in files:
        for line in filter(str.strip, Path(file).read_text("utf-8").splitlines()):
            key, _, chinese = line.strip().partition(" ")
            message = by_key.get(key)
            fault = translations.fault(message.id, chinese) if message else "no such key"
            if fault or not chinese:
                refused.append(f"{key} {fault or 'empty'}")
            else:
                message.string = chinese.strip()
                message.flags.discard("fuzzy")
    _save(catalog)
    if refused:
        sys.exit("\n".join(refused))


if __name__ == "__main__":
    commands = {command.__name__: command for command in (update, todo, show, merge)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("arguments", nargs="*", help="a part, such as 2/3, or files to merge")
    options = parser.parse_args()
    commands[options.command](*options.arguments)
