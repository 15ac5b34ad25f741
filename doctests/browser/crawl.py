"""Open pages as a reader would, and list what is wrong with each."""

import functools
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from axe_playwright_python.sync_playwright import Axe
from bs4 import BeautifulSoup
from playwright.sync_api import Page, Route

FIRST_LOAD_BYTES = 1_500_000

# Preloading would fetch the style sheets, which a page opened from disk may not do.
_AXE = {"resultTypes": ["violations"], "preload": False}
_SETTLE = "async () => { await window.MathJax?.startup?.promise; await document.fonts.ready; }"
_UNRENDERED = """() => [...document.querySelectorAll(".math")]
    .filter((math) => !math.querySelector("mjx-container") || math.querySelector("mjx-merror"))
    .map((math) => math.textContent)"""
_OVERFLOW = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
_LOADED = """performance.getEntries().reduce((sum, each) => sum + (each.decodedBodySize ?? 0), 0)"""


@functools.cache
def _ids_and_links(path: Path) -> tuple[set[str], list[str]]:
    page = BeautifulSoup(path.read_text("utf-8"), "html.parser")
    return {tag["id"] for tag in page(id=True)}, [tag["href"] for tag in page(href=True)]


def broken_links(path: Path) -> Iterator[str]:
    """Yield each link within the site whose file or anchor does not exist."""
    for link in _ids_and_links(path)[1]:
        url = urlsplit(link)
        target = (path.parent / unquote(url.path)).resolve() if url.path else path
        if not url.scheme and not (
            target.is_file() and (not url.fragment or url.fragment in _ids_and_links(target)[0])
        ):
            yield f"broken link: {link}"


def faults(page: Page, url: str) -> list[str]:
    """Load a page in a new tab, and let no request leave its host."""
    found = []

    def stay_home(route: Route) -> None:
        if urlsplit(route.request.url).netloc == urlsplit(url).netloc:
            route.continue_()
        else:
            found.append(f"another host: {route.request.url}")
            route.abort()

    page.route("**/*", stay_home)
    page.on("console", lambda line: line.type == "error" and found.append(f"console: {line.text}"))
    page.on("pageerror", lambda error: found.append(f"console: {error}"))
    page.goto(url)
    page.evaluate(_SETTLE)
    found += [f"unrendered: {latex}" for latex in page.evaluate(_UNRENDERED)]
    if (pixels := page.evaluate(_OVERFLOW)) > 0:
        found.append(f"sideways scroll: {pixels} px")
    if (size := page.evaluate(_LOADED)) > FIRST_LOAD_BYTES:
        found.append(f"first load: {size} bytes")
    for violation in Axe().run(page, options=_AXE).response["violations"]:
        if violation["impact"] in ("serious", "critical"):
            found.append(
                f"accessibility: {violation['id']} at {violation['nodes'][0]['html'][:200]}"
            )
    return found
