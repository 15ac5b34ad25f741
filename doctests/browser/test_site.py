import pytest

from docs.build import LANGUAGES
from doctests.browser import crawl

ADAMW = "api/oarlock.optimizer.AdamW.html"
# One page of each kind, for the checks that a whole crawl would only repeat.
KINDS = [
    "index.html",
    "api/oarlock.optimizer.html",
    ADAMW,
    "api/oarlock.optimizer.lr.OneCycleLR.html",
    "api/oarlock.matmul_with_flatten.html",
    "api/oarlock.torch.html",
    "guides/choosing.html",
    "_modules/oarlock/optimizer/_base/state.html",
    "search.html?q=Adam",
]

each_language = pytest.mark.parametrize("language", LANGUAGES)


def faults_by_page(context, urls):
    found = {}
    for url in urls:
        with context.new_page() as tab:
            found[url] = crawl.faults(tab, url)
    assert found
    return {url: faults for url, faults in found.items() if faults}


def test_no_link_or_anchor_is_broken(site):
    assert not {path: x for path in site.rglob("*.html") if (x := list(crawl.broken_links(path)))}


@each_language
def test_every_page_is_sound_on_a_phone(page, site, address, language):
    paths = [site / "index.html", *sorted((site / language).rglob("*.html"))]
    urls = [address + path.relative_to(site).as_posix() for path in paths]
    assert not faults_by_page(page.context, urls)


@each_language
def test_pages_are_sound_from_disk_on_a_dark_desktop(browser, site, language):
    with browser.new_context(color_scheme="dark") as context:
        assert not faults_by_page(context, [f"{site.as_uri()}/{language}/{x}" for x in KINDS])


@pytest.mark.parametrize(
    ("fault", "html"),
    [
        ("broken link", '<a href="nowhere.html">a</a>'),
        ("broken link", '<a href="../index.html#nowhere">a</a>'),
        ("console", "<script>undefinedFunction()</script>"),
        ("console", '<img alt="" src="nowhere.png">'),
        ("another host", '<img alt="" src="{other_name}en/_static/logo.svg">'),
        ("unrendered", r'<span class="math">\(\frac{a\)</span>'),
        ("unrendered", r'<span class="math">\(\nosuchcommand\)</span>'),
        ("sideways scroll", '<p style="width: 500px">a</p>'),
        ("first load", f"<!--{' ' * crawl.FIRST_LOAD_BYTES}-->"),
        ("accessibility", '<p style="color: #ddd">faint</p>'),
    ],
    ids=lambda value: value[:20],
)
def test_a_planted_fault_is_found(page, site, address, fault, html):
    html = html.replace("{other_name}", address.replace("127.0.0.1", "localhost"))
    planted = site / f"en/api/planted{hash(html)}.html"
    sound = (site / "en" / ADAMW).read_text("utf-8")
    planted.write_text(sound.replace("</main>", f"{html}</main>"), "utf-8")
    found = [*crawl.broken_links(planted), *crawl.faults(page, f"{address}en/api/{planted.name}")]
    planted.unlink()
    assert any(each.startswith(fault) for each in found)


def test_the_language_switch_keeps_the_page_and_anchor(page, address):
    place = f"{ADAMW}#oarlock.optimizer.AdamW.get_lr"
    page.goto(f"{address}en/{place}")
    for language in ("zh_CN", "en"):
        page.click("#language")
        page.wait_for_url(f"{address}{language}/{place}")


@each_language
def test_the_copy_button_leaves_out_prompts_and_output(page, address, language):
    page.goto(f"{address}{language}/index.html")
    page.click(".highlight-pycon .copy")
    scope = {}
    exec(page.evaluate("navigator.clipboard.readText()"), scope)
    assert scope["w"].round(3).tolist() == [1, -2, 3]


def test_the_menu_opens_on_a_phone_and_the_theme_is_remembered(page, address):
    page.goto(f"{address}en/index.html")
    page.click("#theme")
    page.click("#menu")
    page.click("#pages >> text=Guides")
    page.wait_for_url("**/guides/index.html")
    assert page.evaluate("getComputedStyle(document.body).colorScheme") == "dark"
