"""What a reader finds on an optimizer's or a scheduler's page, and in the porting guide."""

import doctest
import pickle
import re

import pytest
from bs4 import BeautifulSoup

from docs._ext import advice
from docs.build import LANGUAGES
from doctests import examples, inherited, pages, public, schedules, tables

CLASSES = [*public.optimizers(), *public.schedulers()]
NOT_IN_TORCH = ("Lamb", "Lion", "Prodigy", "ScheduleFreeAdamW")
every_language = pytest.mark.parametrize("language", LANGUAGES)


def short(name):
    return name.short


def read(site, language, page):
    return BeautifulSoup((site / language / f"{page}.html").read_text("utf-8"), "html.parser").main


def advice_on(site, language, path):
    return read(site, language, f"api/oarlock.optimizer.{path}").select_one(".advice")


def printed(docstring):
    return [example.want for example in doctest.DocTestParser().get_examples(docstring)]


@every_language
@pytest.mark.parametrize("name", public.optimizers(), ids=short)
def test_the_example_of_every_method_uses_the_pages_optimizer_and_was_run(site, language, name):
    article = read(site, language, f"api/{name.path}")
    sessions = {session.name: session for session in examples.sessions()}
    for member in public.members(name):
        entry = article.find(id=member.path).find_next_sibling("dd")
        code = "".join(block.get_text() for block in entry.select("pre"))
        assert set(re.findall(r"ol\.optimizer\.([A-Z]\w*)\(", code)) == {name.short}, member.path
        assert not list(pages.unproved_blocks(entry, [sessions[member.path]])), member.path


@pytest.mark.parametrize("name", public.optimizers(), ids=short)
def test_the_three_ways_to_take_a_step_show_one_result_which_is_downhill(name):
    if inherited.takes_closure(name):
        refusal = printed(inherited.docstring(inherited.members()[f"{name.path}.minimize"]))[-1]
        assert "step(closure)" in refusal
        return
    (result,) = {
        printed(inherited.docstring(inherited.members()[f"{name.path}.{method}"]))[-1]
        for method in ("step", "minimize", "apply_gradients")
    }
    first, second = map(float, re.findall(r"-?\d+\.\d*", result))
    assert 0 < first < 1
    assert 0 < second < 2


def test_an_inherited_example_prints_what_its_own_optimizer_gives():
    member = inherited.members()["oarlock.optimizer.RMSProp.minimize"]
    # The first step is the rate over the square root of 1 - rho, whatever the gradient.
    assert f"{1 - 0.1 / 0.05**0.5:.4f}" in printed(inherited.docstring(member))[-1]


@every_language
@pytest.mark.parametrize("name", CLASSES, ids=short)
def test_a_page_says_when_to_choose_it_and_repeats_the_porting_guide(site, language, name):
    found = read(site, language, f"api/{name.path}").select_one(".advice")
    defaults = tables.comparisons(name, "Defaults that differ")
    rules = tables.comparisons(name, "Rules that differ")
    assert len(found.select("li")) == 3 + len(defaults) + len(rules)
    code = {each.get_text() for each in found.select("code")}
    assert code >= {call for row in defaults for call in (row.ours, row.theirs)}
    has_counterpart = any(each.startswith("torch.optim.") for each in code)
    assert has_counterpart == (name.short not in ("Lamb", "Lion", "Prodigy", "ScheduleFreeAdamW"))
    for link in found.select("a"):
        guide, anchor = link["href"].split(".html#")
        assert read(site, language, f"api/{guide}").find(id=anchor)


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("RMSProp", "torch.optim.RMSprop"),
        ("RMSProp", "alpha=0.99"),
        ("RMSProp", "epsilon inside the square root"),
        ("AdamW", "no reason to choose another"),
        ("AdamW", "8 bytes"),
        ("Lion", "4 bytes"),
        ("LBFGS", "grows with history_size"),
        ("lr.ReduceOnPlateau", "torch.optim.lr_scheduler.ReduceLROnPlateau"),
    ],
)
def test_a_page_gives_the_fact(site, path, words):
    assert words in advice_on(site, "en", path).get_text()


def test_each_class_is_recommended_in_one_place_only():
    for name in CLASSES:
        assert advice.occasion(name) == advice.OCCASIONS.get(name.short, advice.occasion(name))
    assert advice.OCCASIONS.keys() <= set(map(short, CLASSES))


def test_a_class_that_nothing_recommends_stops_the_build():
    with pytest.raises(LookupError, match="when to choose Planted"):
        advice.occasion(public.Name("oarlock.optimizer.Planted", object))


@pytest.mark.parametrize("name", public.schedulers(), ids=short)
def test_a_schedulers_state_does_not_grow_with_the_run(name):
    scheduler = name.value(**schedules.keywords(schedules.lines(name)[0]))
    sizes = []
    for _ in range(schedules.EPOCHS):
        scheduler.step(*[1.0] * schedules.follows_a_metric(name))
        sizes.append(len(pickle.dumps(scheduler.state_dict())))
    assert sizes[-1] - sizes[0] < schedules.EPOCHS / 2  # under a byte for each epoch


@every_language
def test_our_names_in_the_porting_guide_are_links_and_pytorchs_are_not(site, language):
    article = read(site, language, "guides/porting")
    targets = {
        link["href"].partition("#")[2] for link in article.select("td:first-child a:has(code)")
    }
    assert targets >= {name.path for name in CLASSES if name.short not in NOT_IN_TORCH}
    assert "oarlock.optimizer.Optimizer.clear_grad" in targets
    assert not article.select("td:nth-child(2) a")


def test_the_porting_guide_runs_an_example_that_continues_a_saved_paddle_run():
    (guide,) = (each for each in examples.sessions() if each.name == "docs/guides/porting.md")
    assert re.search(r'opt\.set_state_dict\(paddle\.load\("\w+\.pdopt"', guide.text)
