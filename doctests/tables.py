"""Read the tables of a guide, so that other pages can repeat what its tests have checked."""

import functools
import re
from dataclasses import dataclass

from doctests import public


@dataclass(frozen=True)
class Comparison:
    """A row of the porting guide: our call, PyTorch's, and what its third column says, if any."""

    ours: str
    theirs: str
    remark: str


@functools.cache
def rows(guide: str, heading: str) -> list[list[str]]:
    """The cells of the table under a heading, as Markdown, without the table's head."""
    text = (public.ROOT / f"docs/guides/{guide}.md").read_text("utf-8")
    section = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [line.split(" | ") for line in re.findall(r"^\| (.*) \|$", section, re.MULTILINE)[1:]]


def called(call: str) -> str:
    """The name that a call opens with."""
    return call.partition("(")[0]


def comparisons(name: public.Name, *headings: str) -> list[Comparison]:
    """The rows about a class under some headings of the porting guide."""
    found = (
        Comparison(ours.strip("`"), theirs.strip("`"), remark=next(iter(rest), ""))
        for heading in headings
        for ours, theirs, *rest in rows("porting", heading)
    )
    return [each for each in found if called(each.ours) == name.short]
