"""Drop the span that Sphinx puts around each word of code, which the theme does not style."""

import re
from typing import Any

from sphinx.application import Sphinx

_WORD = re.compile(r'<span class="pre">([^<]*)</span>')


def drop_spans(
    app: Sphinx, page: str, template: str, context: dict[str, Any], tree: object
) -> None:
    if "body" in context:
        context["body"] = _WORD.sub(r"\1", context["body"])


def setup(app: Sphinx) -> None:
    app.connect("html-page-context", drop_spans)
