"""The home page and the performance page, as a new reader meets them."""

import re
import statistics
import tomllib
from collections import defaultdict

import pytest

from benchmarks import readme
from benchmarks.__main__ import RESULTS
from docs.build import LANGUAGES
from doctests import public

# Headings of one word that mean the same wherever they stand. The catalog has one translation
# for each message, so a word with two meanings must give way to a phrase on one of its pages.
ONE_MEANING = {
    "Case",
    "Paddle",
    "Checkpoints",
    "Command",
    "Oarlock",
    "Optimizers",
    "Schedulers",
    "Write",
}


def ratio(tag):
    return float(tag.get_text().rstrip("\N{MULTIPLICATION SIGN}"))


def test_the_home_page_gives_the_install_command_and_the_supported_pythons(articles):
    text = articles["en"]["index.html"].get_text()
    project = tomllib.loads((public.ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    oldest = re.search(r">=\s*([\d.]+)", project["requires-python"])[1]
    assert "$ pip install .\n" in text
    assert f"Python {oldest} " in text


@pytest.mark.parametrize("language", LANGUAGES)
def test_each_figure_on_the_home_page_is_the_median_of_the_rows_that_it_links_to(
    articles, language
):
    tiles = articles[language]["index.html"].select(".headline > div")
    assert tiles
    for tile in tiles:
        page, anchor = tile.a["href"].split("#")
        rows = articles[language][page].find(id=anchor).select("tbody b")
        assert ratio(tile.b) == pytest.approx(statistics.median(map(ratio, rows)), rel=0.005)


@pytest.mark.parametrize("language", LANGUAGES)
def test_the_home_page_leads_to_what_has_not_run_on_a_gpu(articles, language):
    link = articles[language]["index.html"].select_one('.points a[href="guides/gpu.html"]')
    assert "CUDA 12" in link.parent.get_text()


def test_the_readmes_figures_are_the_recorded_ones():
    text = readme.README.read_text("utf-8")
    assert readme.updated(text, RESULTS) == text


def test_the_chinese_workloads_hold_no_english_word(articles):
    code = {each.short for each in public.documented()}
    cells = articles["zh_CN"]["performance.html"].select("table.results tbody td:first-child")
    parts = {part for cell in cells for part in cell.text.split("\N{FULLWIDTH COMMA}")}
    assert parts
    # A part may be a name of the API. Within a phrase, "step" is a word and "step()" is code.
    phrases = " ".join(parts - code)
    assert set(re.findall(r"\b[a-z]{3,}\b(?!\()", phrases, re.ASCII)) <= {"randperm"}


def test_no_word_heads_two_things_unless_it_has_one_meaning(articles):
    places = defaultdict(set)
    for page, article in articles["en"].items():
        if not page.startswith("api/"):
            for heading in article.select("th, h1, h2, h3"):
                if re.fullmatch(r"\w+", word := heading.get_text().rstrip("#")):
                    places[word].add(page)
    assert {word for word in places if len(places[word]) > 1} <= ONE_MEANING
