"""Find the examples in docstrings and Markdown, and run them with a strict float comparison."""

import contextlib
import doctest
import functools
import inspect
import re
import sys
import tempfile
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
from markdown_it import MarkdownIt

from doctests import inherited, public

PYTHON_LANGUAGES = frozenset({"default", "ipython", "py", "py3", "pycon", "python", "python3"})
PYTHON_LINE = re.compile(r"^\s*(>>>|import \w|from [\w.]+ import )", re.MULTILINE)

_FLOAT = re.compile(r"((?<![\w.])-?\d+(?:\.\d*(?:e[-+]?\d+)?|e[-+]?\d+)(?![\w.]))")
_PEER = re.compile(
    r"^\s*(import|from) ((oarlock\.)?(torch|paddle)|jax|optax|mpi4py)\b", re.MULTILINE
)


@dataclass(frozen=True)
class Session:
    """The examples of one docstring or one page, which share a namespace."""

    name: str
    text: str

    @property
    def examples(self) -> list[doctest.Example]:
        return doctest.DocTestParser().get_examples(self.text, self.name)

    @property
    def needs_peer(self) -> bool:
        return any(_PEER.search(example.source) for example in self.examples)


def from_markdown(name: str, markdown: str) -> Session:
    """Keep the ``pycon`` fences, on their own line numbers; refuse Python that would not run."""
    lines = [""] * (markdown.count("\n") + 1)
    for token in MarkdownIt().parse(markdown):
        if token.map is None:
            continue
        start = token.map[0]
        if token.type == "fence" and token.info == "pycon":
            shown = token.content.splitlines()
            lines[start + 1 : start + 1 + len(shown)] = shown
            is_run = not any(
                isinstance(part, str) and part.strip()
                for part in doctest.DocTestParser().parse(token.content)
            )
        elif token.type in ("fence", "code_block"):
            is_run = token.info not in PYTHON_LANGUAGES and not PYTHON_LINE.search(token.content)
        else:
            is_run = not markdown.splitlines()[start].lstrip().startswith(">>>")
        if not is_run:
            raise ValueError(f"{name}:{start + 1}: Python must be `>>>` lines in a pycon fence")
    return Session(name, "\n".join(lines))


@functools.cache
def sessions() -> list[Session]:
    """Every example of the project."""
    modules = sorted({name.parent for name in public.names()})
    pages = [public.ROOT / "README.md", *sorted(public.ROOT.glob("docs/[!_]*.md"))]
    pages += sorted(public.ROOT.glob("docs/[!_]*/**/*.md"))
    inherited_members = inherited.members().items()
    found = [
        *(Session(name.path, name.docstring) for name in public.documented()),
        *(Session(path, inherited.docstring(member)) for path, member in inherited_members),
        *(Session(module, inspect.getdoc(sys.modules[module]) or "") for module in modules),
        *(
            from_markdown(page.relative_to(public.ROOT).as_posix(), page.read_text("utf-8"))
            for page in pages
        ),
    ]
    return [session for session in found if session.examples]


def _same_float(shown: str, actual: str) -> bool:
    """The actual value must round to the digits shown, and ``0.1`` may not stand for 0.14."""
    want, got = Decimal(shown), Decimal(actual)
    last_digit = Decimal(1).scaleb(want.as_tuple().exponent)
    return abs(want - got) <= min(last_digit / 2, abs(want) / 10**6)


class StrictChecker(doctest.OutputChecker):
    """Compare text exactly, but for padding and for float digits beyond those shown."""

    def check_output(self, want: str, got: str, optionflags: int) -> bool:
        shown, actual = _FLOAT.split(want.replace("<BLANKLINE>", "")), _FLOAT.split(got)
        return (
            len(shown) == len(actual)
            and all(a.split() == b.split() for a, b in zip(shown[::2], actual[::2], strict=True))
            and all(map(_same_float, shown[1::2], actual[1::2]))
        )


@functools.cache
def failures(session: Session) -> str:
    """Run a session in an empty folder, once, and return the report of what went wrong."""
    examples = session.examples
    if any(example.options for example in examples):
        return f"{session.name}: a `# doctest:` option would weaken the check"
    test = doctest.DocTest(examples, {"__name__": "__main__"}, session.name, session.name, 0, None)
    report = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), np.printoptions():
        doctest.DocTestRunner(StrictChecker(), verbose=False).run(test, out=report.append)
    return "".join(report)
