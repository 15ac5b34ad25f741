import ast
import code
import doctest

import pytest
from playwright.sync_api import expect

from docs.build import LANGUAGES

RMSPROP = "oarlock.optimizer.RMSProp"
ADAM = "oarlock.optimizer.Adam"

each_language = pytest.mark.parametrize("language", LANGUAGES)
each_width = pytest.mark.parametrize("width", [320, 390, 1000, 1400])


class Prompt(code.InteractiveConsole):
    """Python's prompt, which notes each statement that it accepts instead of running it."""

    def __init__(self):
        super().__init__()
        self.accepted = []

    def runsource(self, source, *args, **options):
        is_incomplete = super().runsource(source, *args, **options)
        if not is_incomplete:
            self.accepted.append(source)
        return is_incomplete

    def runcode(self, code):
        pass

    def showsyntaxerror(self, *args, **options):
        raise SyntaxError("\n".join(self.buffer))


def settle(page):
    page.wait_for_load_state()
    page.evaluate("async () => { await window.MathJax?.startup?.promise; }")


def visit(page, url, width=390):
    page.set_viewport_size({"width": width, "height": 844})
    page.goto(url)
    settle(page)


def by_id(page, anchor):
    return page.locator(f'[id="{anchor}"]')


def assert_pastes(page):
    for block in page.locator(".highlight-pycon .highlight").all():
        block.locator(".copy").click()
        prompt = Prompt()
        for line in page.evaluate("navigator.clipboard.readText()").splitlines():
            prompt.push(line)
        shown = doctest.DocTestParser().get_examples(block.locator("pre").text_content())
        expected = ast.parse("".join(example.source for example in shown))
        assert ast.dump(ast.parse("\n".join(prompt.accepted))) == ast.dump(expected)


def test_a_parameter_is_a_link_to_itself(page, address):
    visit(page, f"{address}en/api/{ADAM}.html")
    page.locator(".entries dt").get_by_role("link", name="amsgrad").click()
    assert page.url.endswith(f"#{ADAM}.amsgrad")
    expect(page.locator("dt:target")).to_be_in_viewport()


def test_an_inherited_method_leads_to_its_source_and_back(page, address):
    visit(page, f"{address}en/api/{RMSPROP}.html")
    by_id(page, f"{RMSPROP}.get_lr").locator(".source").click()
    expect(page.locator(".definition:target")).to_be_in_viewport()
    page.locator(".definition:target a").first.click()
    expect(page.locator(".sig:target .sig-name")).to_have_text("get_lr")


@each_width
@pytest.mark.parametrize("past", [0, 150])
def test_the_language_switch_keeps_the_place_scrolled_to(page, address, width, past):
    visit(page, f"{address}en/api/{RMSPROP}.html#{RMSPROP}.rho", width)
    member = by_id(page, f"{RMSPROP}.minimize")
    member.evaluate("(member, past) => { member.scrollIntoView(); scrollBy(0, past); }", past)
    before = member.bounding_box()["y"]
    page.click("#language")
    page.wait_for_url(f"{address}zh_CN/api/{RMSPROP}.html#{RMSPROP}.minimize*")
    page.wait_for_function("!sessionStorage.getItem('place')")
    # The text before the place is of another length in Chinese.
    assert member.bounding_box()["y"] == pytest.approx(before, abs=2 + past / 2)


@each_language
@each_width
def test_the_outline_leads_to_a_method_from_anywhere(page, address, language, width):
    visit(page, f"{address}{language}/api/{RMSPROP}.html", width)
    page.evaluate("scrollTo(0, 1000)")
    if width < 1400:
        page.click("#open-outline")
    page.locator("#outline").get_by_role("link", name="get_lr").click()
    expect(page.locator(":popover-open")).to_have_count(0)
    header = page.locator("header").bounding_box()
    assert header["height"] <= by_id(page, f"{RMSPROP}.get_lr").bounding_box()["y"] < 200


@each_width
def test_the_keyboard_reaches_the_outline_in_a_few_presses(page, address, width):
    visit(page, f"{address}en/api/{RMSPROP}.html", width)
    for _ in range(10):
        page.keyboard.press("Tab")
        if page.locator("#open-outline:focus, [href='#outline']:focus").count():
            break
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    expect(page.locator("#outline a").first).to_be_focused()


@pytest.mark.parametrize(("button", "panel"), [("#menu", "#pages"), ("#open-outline", "#outline")])
def test_escape_closes_a_menu_and_returns_to_its_button(page, address, button, panel):
    visit(page, f"{address}en/api/{RMSPROP}.html")
    page.press(button, "Enter")
    page.keyboard.press("Tab")
    expect(page.locator(f"{panel} a").first).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator(panel)).to_be_hidden()
    expect(page.locator(button)).to_be_focused()


@each_language
@pytest.mark.parametrize("width", [320, 390])
def test_a_phone_has_room_for_a_query_and_a_finger(page, address, language, width):
    visit(page, f"{address}{language}/api/{RMSPROP}.html", width)
    assert page.locator("form[role=search] input[name=q]").bounding_box()["width"] >= width / 2
    for control in page.locator("header > :is(a, button), header input, .copy, .pager a").all():
        box = control.bounding_box()
        assert min(box["width"], box["height"]) >= 44, control


def test_a_wide_table_keeps_its_first_column_and_says_that_there_is_more(page, address):
    visit(page, f"{address}en/api/oarlock.optimizer.html", 320)
    table = page.locator("table.features")
    cue = page.locator(".more-columns:has(+ .features)")
    expect(cue).to_be_visible()
    table.evaluate("(table) => table.scrollTo(table.scrollWidth, 0)")
    first = table.locator("th").first.bounding_box()
    last = table.locator("th").last.bounding_box()
    assert first["x"] == pytest.approx(table.bounding_box()["x"], abs=1)
    assert first["x"] + first["width"] <= last["x"] <= 320 - last["width"]
    page.set_viewport_size({"width": 1400, "height": 844})
    expect(cue).to_be_hidden()


@each_language
def test_every_example_in_the_guides_pastes_at_the_prompt(page, site, address, language):
    for path in ["index.html", "quickstart.html", *(site / language).glob("guides/*.html")]:
        visit(page, address + (site / language / path).relative_to(site).as_posix())
        assert_pastes(page)


def test_awkward_blocks_paste_at_the_prompt(page, address):
    visit(page, f"{address}en/index.html")
    page.locator(".highlight-pycon pre").first.evaluate(
        "(block, text) => { block.textContent = text; }",
        ">>> for i in (1, 2): i\n1\n2\n"
        ">>> class A:\n...     x = 1\n...\n...     y = 2\n"
        ">>> A.z\nTraceback (most recent call last):\n...\nAttributeError\n"
        ">>> while (\n...     False): pass\n"
        ">>> if A:  # the last\n...     pass\n",
    )
    assert_pastes(page)
