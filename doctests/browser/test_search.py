"""The search, used as a reader would use it."""

import fnmatch
import inspect
import re
import tomllib
from urllib.parse import quote, urldefrag

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from docs._ext.search import VOCABULARY
from docs._ext.search_records import plain_math
from docs.build import LANGUAGES
from doctests import public

QUERIES = tomllib.loads((public.ROOT / "locales/search.toml").read_text("utf-8"))
QUESTIONS = tomllib.loads((public.ROOT / "locales/questions.toml").read_text("utf-8"))
BOX = "input[name=q]"
OPTIMIZER = "api/oarlock.optimizer.Optimizer.html#oarlock.optimizer.Optimizer"

# Types each query into the box of the search page, and reads the first three links.
FIRST_THREE = """async (queries) => {
    const box = document.querySelector("input[name=q]");
    const found = {};
    for (const query of queries) {
        box.value = query;
        box.dispatchEvent(new InputEvent("input"));
        await new Promise((resolve) => setTimeout(resolve));
        const links = [...document.querySelectorAll("ul.search a")].slice(0, 3);
        found[query] = links.map((link) => link.getAttribute("href"));
    }
    return found;
}"""

each_language = pytest.mark.parametrize("language", LANGUAGES)


def search(page, address, query, language="en"):
    page.goto(f"{address}{language}/search.html?q={quote(query)}")
    page.wait_for_selector("#search-status:not(:empty)")


def first_three(page, address, queries, language="en"):
    search(page, address, "Adam", language)
    return page.evaluate(FIRST_THREE, list(queries))


def misses(found, answers, places=3):
    """The queries whose answer is not among the first links, each with the links that it got."""
    return {
        query: links
        for query, links in found.items()
        if not fnmatch.filter(
            [*links[:places], *(urldefrag(link).url for link in links[:places])], answers[query]
        )
    }


@each_language
def test_the_right_page_is_in_the_first_three(page, address, language):
    answers = QUERIES["both"] | QUERIES[language]
    assert not misses(first_three(page, address, answers, language), answers)


@each_language
def test_an_everyday_question_has_an_answer_in_the_first_three(page, address, language):
    for query, links in first_three(page, address, QUESTIONS[language], language).items():
        pages = [urldefrag(link).url for link in links]
        assert any(fnmatch.filter(pages, each) for each in QUESTIONS[language][query]), query


@each_language
def test_a_name_of_pytorchs_leads_first_to_ours(page, address, language):
    answers = {
        "ReduceLROnPlateau": "api/oarlock.optimizer.lr.ReduceOnPlateau.html",
        "cosineannealinglr": "api/oarlock.optimizer.lr.CosineAnnealingDecay.html",
        "ConstantLR": "api/oarlock.optimizer.lr.PiecewiseDecay.html",
        "torch.nn.utils.clip_grad_norm_": "api/oarlock.nn.ClipGradByGlobalNorm.html",
        "zero_grad": f"{OPTIMIZER}.clear_grad",
        "optimizer.load_state_dict": f"{OPTIMIZER}.set_state_dict",
    }
    assert not misses(first_three(page, address, answers, language), answers, places=1)


def test_every_name_and_member_comes_first_for_its_full_name(page, address):
    answers = {name.path: f"api/{name.page}.html" for name in public.names()}
    answers |= {
        x.path: f"api/{x.page}.html#{x.path}" for x in public.front_optimizers(*public.FRONTS)
    }
    for name in public.names():
        for member in public.members(name):
            query = member.path if name.page in public.FRONTS else f"{name.short}.{member.short}"
            answers[query] = f"api/{name.page}.html#{member.path}"
    assert not misses(first_three(page, address, answers), answers, places=1)


def test_every_parameter_of_an_optimizer_or_scheduler_is_found(page, address):
    answers = {
        f"{name.short} {parameter}": f"api/{name.path}.html"
        for name in (*public.optimizers(), *public.schedulers())
        for parameter in inspect.signature(name.value).parameters
    }
    assert not misses(first_three(page, address, answers), answers, places=1)


def test_every_page_in_the_vocabulary_exists(page, address):
    concepts = tomllib.loads(VOCABULARY.read_text("utf-8"))["concepts"].values()
    search(page, address, "Adam")
    indexed = page.evaluate(
        """Object.entries(SEARCH_INDEX.pages).flatMap(([name, records]) =>
            records.map(({ anchor }) => (anchor ? `${name}#${anchor}` : name)))"""
    )
    assert not {each for concept in concepts for each in concept.get("pages", ())} - set(indexed)


@each_language
def test_a_result_opens_from_disk_at_its_section_with_the_match_marked(page, site, language):
    page.goto((site / language / "api/oarlock.optimizer.SGD.html").as_uri())
    page.locator(BOX).press_sequentially("XDG_CACHE_HOME")
    first = page.locator("#search-panel li").first
    expect(first.locator("p mark", has_text="XDG_CACHE_HOME")).to_be_visible()
    first.click()
    page.wait_for_url("**/performance.html#the-compilation-cache")
    expect(page.locator("main mark", has_text="XDG_CACHE_HOME")).to_be_in_viewport()
    page.keyboard.press("Escape")
    expect(page.locator("main mark")).to_have_count(0)


def test_an_excerpt_is_cut_between_words(page, address):
    search(page, address, "digest toolchain checksum overflow replay")
    paragraphs = page.evaluate(
        "Object.values(SEARCH_INDEX.pages).flat().flatMap((record) => record.text ?? [])"
    )
    cut = [text for text in page.locator("ul.search p").all_text_contents() if "…" in text]
    assert any(text.startswith("…") for text in cut)
    for text in cut:
        assert any(f" {text.strip('…')} " in f" {paragraph} " for paragraph in paragraphs)


def test_an_excerpt_keeps_its_formulas(page, address):
    search(page, address, "Adam.beta1")
    excerpt = page.locator("ul.search p").first
    expect(excerpt).to_contain_text("\N{GREEK SMALL LETTER BETA}_1")
    assert plain_math(r"\frac{1}{1 + e^{-x}}") == "1/(1 + e^(-x))"


@each_language
def test_no_result_brings_suggestions(page, address, language):
    search(page, address, "rnzqrop", language)
    expect(page.locator("ul.search a")).to_have_count(0)
    page.locator(".search-more a", has_text="RMSProp").click()
    page.wait_for_url("**/api/oarlock.optimizer.RMSProp.html")


@pytest.mark.parametrize("query", ["<kbd>qqzz</kbd>$&", '"><kbd>Adam</kbd> (.*[\\'])
def test_the_query_stays_text(page, address, query):
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(f"{address}en/index.html")
    page.fill(BOX, query)
    expect(page.locator("#search-panel")).to_be_visible()
    expect(page.locator("#search-panel kbd")).to_have_count(0)
    page.press(BOX, "Enter")
    page.wait_for_selector("#search-status:not(:empty)")
    expect(page.locator("main kbd")).to_have_count(0)
    expect(page.locator(BOX)).to_have_value(query)
    if "Adam" not in query:
        expect(page.locator("#search-status")).to_contain_text(query)
    assert not errors


def test_the_index_loads_only_when_the_box_is_used(page, address):
    page.goto(f"{address}en/index.html")
    assert page.evaluate("typeof SEARCH_INDEX") == "undefined"
    with page.expect_request("**/en/searchindex.js"):
        page.focus(BOX)


def test_the_keyboard_reaches_opens_and_closes_results(page, address):
    page.goto(f"{address}en/guides/gpu.html")
    page.keyboard.press("/")
    page.keyboard.type("Lion")
    panel = page.locator("#search-panel")
    first = panel.locator("a").first
    expect(first).to_have_text("Lion")
    page.keyboard.press("ArrowDown")
    expect(first).to_be_focused()
    page.keyboard.press("Escape")
    expect(panel).to_be_hidden()
    expect(page.locator(BOX)).to_be_focused()
    page.keyboard.press("ArrowDown")
    expect(panel).to_be_visible()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    page.wait_for_url(re.compile(r"optimizer\.Lion\.html$"))


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_open_panel_is_sound_on_a_small_phone(page, address, scheme):
    page.set_viewport_size({"width": 320, "height": 640})
    page.emulate_media(color_scheme=scheme)
    page.goto(f"{address}en/guides/index.html")
    page.fill(BOX, "cosine warm restarts")
    panel = page.locator("#search-panel")
    expect(panel).to_be_in_viewport(ratio=1)
    assert panel.evaluate("panel => panel.scrollWidth <= panel.clientWidth")
    assert not Axe().run(page, context="header").response["violations"]
