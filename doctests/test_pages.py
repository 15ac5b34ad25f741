import functools
import inspect
import re
from itertools import islice

import pytest
from bs4 import BeautifulSoup
from sphinx.util.inventory import InventoryFile

from docs._ext import front_pages
from docs._ext.usage import Usage
from docs.build import LANGUAGES
from doctests import examples, pages, public
from oarlock import _docstrings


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
        article = articles[language][f"api/{name.page}.html"]
        anchors = {signature.get("id") for signature in article.select(".sig")}
        assert anchors >= {each.path for each in (name, *public.members(name))}
        assert ">>>" in article.get_text(), name.path


@pytest.mark.parametrize("language", LANGUAGES)
def test_no_markup_shows_raw(articles, language):
    assert not found_by(pages.raw_markup, articles[language])


def test_no_page_names_a_private_base_class(articles):
    classes = [name.value for name in public.names() if inspect.isclass(name.value)]
    bases = {base for each in classes for base in each.__mro__ if "._" in base.__module__}
    private = {base.__name__ for base in bases} - {name.short for name in public.names()}
    assert "StateMethods" in private
    pattern = re.compile(rf"\b(?:{'|'.join(private)})\b")
    reference = {page: text for page, text in articles["en"].items() if page.startswith("api/")}
    assert not found_by(lambda article: pattern.findall(article.get_text(" ")), reference)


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
def test_each_language_has_llms_txt_and_an_inventory(site, language):
    listed = (site / language / "llms.txt").read_text("utf-8")
    inventory = InventoryFile.loads((site / language / "objects.inv").read_bytes(), uri="").data
    known = {path for objects in inventory.values() for path in objects}
    for name in public.names():
        assert f"(api/{name.page}.html)" in listed
        assert name.path in known


@pytest.mark.parametrize("language", LANGUAGES)
def test_every_parameter_links_to_an_anchor_of_its_own(articles, language):
    for name in public.names():
        article = articles[language][f"api/{name.page}.html"]
        anchors = [tag["id"] for tag in article(id=True)]
        assert len(anchors) == len(set(anchors)), name.path
        links = {
            (link["href"].removesuffix("-parameters"), link.text.lstrip("*"))
            for link in article.select(".entries dt > a")
            if link["href"].removeprefix("#") in anchors
        }
        for each in (name, *public.members(name)):
            section = _docstrings.sections(each.docstring).get("Parameters", "")
            for entry in _docstrings.entries("Parameters", section):
                is_shared = each.page in public.FRONTS and front_pages.is_shared(each.page, entry)
                for word in re.findall(r"\w+", entry.name):
                    assert (f"#{each.page if is_shared else each.path}.{word}", word) in links


@pytest.mark.parametrize("language", LANGUAGES)
def test_every_signature_leads_to_its_source_and_back(site, articles, language):
    values = {x.path: x.value for name in public.names() for x in (name, *public.members(name))}
    read = functools.cache(lambda path: html(path.read_text("utf-8")))
    for article in articles[language].values():
        for signature in article.select(".sig"):
            value = values[signature["id"]]
            file, line = signature.select_one("a.source")["href"].split("#")
            definition = read(site / language / "api" / file).find(id=line)
            shown = "".join(each.text for each in islice(definition.next_siblings, 100))
            assert shown.startswith(inspect.getsource(getattr(value, "fget", value))[:60])
            assert value in [values[link["href"].partition("#")[2]] for link in definition("a")]


@pytest.mark.parametrize("language", LANGUAGES)
def test_next_passes_through_every_page_and_previous_returns(site, articles, language):
    def follow(path, direction):
        link = re.search(f'<a rel="{direction}" href="(.+?)"', path.read_text("utf-8"))
        return link and (path.parent / link[1]).resolve()

    folder = (site / language).resolve()
    visited = [folder / "index.html"]
    while following := follow(visited[-1], "next"):
        assert follow(following, "prev") == visited[-1]
        visited.append(following)
    assert set(visited) == {folder / page for page in articles[language] if page != "search.html"}


@pytest.mark.parametrize(
    ("path", "target"),
    [
        ("oarlock.matmul_with_flatten", "../guides/gradient_check.html#"),
        ("oarlock.testing.check_grad", "../guides/gradient_check.html#"),
        ("oarlock.optimizer.AdamW", "../guides/checkpoints.html#saving-and-resuming"),
        ("oarlock.optimizer.RMSProp", "oarlock.optimizer.Optimizer.html#"),
        ("oarlock.optimizer.RMSProp", "oarlock.optimizer.AdamW.html#"),
        ("oarlock.optimizer.RMSProp", "../guides/"),
        ("oarlock.optimizer.Optimizer", "oarlock.optimizer.RMSProp.html#"),
        ("oarlock.Tensor.stop_gradient", "oarlock.ir.Value.html#oarlock.ir.Value.stop_gradient"),
        ("oarlock.Tensor.stop_gradient", "../guides/autograd.html#"),
    ],
)
@pytest.mark.parametrize("language", LANGUAGES)
def test_a_name_links_to_its_guides_and_relatives(articles, language, path, target):
    (signature,) = filter(None, (x.find(id=path) for x in articles[language].values()))
    links = signature.parent.select(":scope > dd > .related a")
    assert any(link["href"].startswith(target) for link in links)


def test_examples_use_the_names_that_they_import_and_not_those_that_they_quote():
    usage = Usage()
    usage.read(">>> import oarlock as ol\n>>> from oarlock.optimizer import SGD as S", "first")
    usage.read('>>> S(ol.optimizer.lr.StepDecay(1, 1)).step("ol.save", np.load)', "second")
    assert usage.paths == dict.fromkeys(
        ["oarlock.optimizer.SGD", "oarlock.optimizer.lr.StepDecay"], "second"
    )
    assert usage.attributes["step"] == "second"
