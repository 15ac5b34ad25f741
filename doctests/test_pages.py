import pytest
from bs4 import BeautifulSoup
from sphinx.util.inventory import InventoryFile

from docs.build import LANGUAGES
from doctests import examples, pages, public


@pytest.fixture(scope="module")
def articles(site):
    return {language: dict(pages.articles(site / language)) for language in LANGUAGES}


def found_by(check, articles):
    return {page: found for page, article in articles.items() if (found := list(check(article)))}


def html(text):
    return BeautifulSoup(text, "html.parser")


@pytest.mark.parametrize("language", LANGUAGES)
def test_every_python_block_is_an_example_that_passed(articles, language):
    # Those that need a peer are run, every one, by `make test-peers`.
    passed = [s for s in examples.sessions() if s.needs_peer or not examples.failures(s)]
    assert not found_by(lambda page: pages.unproved_blocks(page, passed), articles[language])


@pytest.mark.parametrize("language", LANGUAGES)
def test_every_public_name_has_a_page_with_its_members_and_an_example(articles, language):
    for name in public.names():
        article = articles[language][f"api/{name.path}.html"]
        anchors = {signature.get("id") for signature in article.select(".sig")}
        assert anchors >= {each.path for each in (name, *public.members(name))}
        assert ">>>" in article.get_text(), name.path


@pytest.mark.parametrize("language", LANGUAGES)
def test_no_markup_shows_raw(articles, language):
    assert not found_by(pages.raw_markup, articles[language])


def test_no_english_label_is_left_in_the_chinese_pages(articles):
    assert not found_by(pages.english_labels, articles["zh_CN"])


@pytest.mark.parametrize(
    ("block", "is_proved"),
    [
        ("<pre>>>> x = 2  # another comment\n>>> x\n2\n</pre>", True),
        ("<pre>>>> x = 3\n</pre>", False),
        ("<pre>>>> x\n3\n</pre>", False),
        ("<pre>import oarlock</pre>", False),
        ('<div class="highlight-python"><pre>x = 2</pre></div>', False),
    ],
)
def test_a_block_that_is_shown_and_not_run_fails(block, is_proved):
    ran = [examples.Session("planted", ">>> x = 2  # a comment\n>>> x\n2\n")]
    assert bool(list(pages.unproved_blocks(html(block), ran))) != is_proved


def test_raw_markup_and_english_labels_are_seen_in_prose_but_not_in_code():
    assert pages.raw_markup(html("<p>the rate:math:`x`</p>"))
    assert not pages.raw_markup(html("<p><code>`x`</code></p>"))
    assert pages.english_labels(html("<p>Returns</p>"))
    assert not pages.english_labels(html("<pre>Returns</pre>"))


@pytest.mark.parametrize("language", LANGUAGES)
def test_each_language_has_llms_txt_an_inventory_and_source_links(site, articles, language):
    listed = (site / language / "llms.txt").read_text("utf-8")
    inventory = InventoryFile.loads((site / language / "objects.inv").read_bytes(), uri="").data
    known = {path for objects in inventory.values() for path in objects}
    for name in public.names():
        assert f"(api/{name.path}.html)" in listed
        assert name.path in known
        assert articles[language][f"api/{name.path}.html"].select(".viewcode-link"), name.path
