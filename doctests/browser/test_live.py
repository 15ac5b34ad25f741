import json
import random

import numpy as np
import pytest
from bs4 import BeautifulSoup

from docs._ext import problems
from docs.build import LANGUAGES
from doctests import formulas, public, schedules, trees
from doctests.browser import crawl

TOLERANCE = 1e-9
TRIALS = 25
ADAM = "api/oarlock.optimizer.Adam.html"
WARMUP = "api/oarlock.optimizer.lr.LinearWarmup.html"
CHOOSING = "guides/choosing.html"
OPTIMIZERS = formulas.executed(public.optimizers())
SCHEDULERS = formulas.executed(public.schedulers())

# Put each control at a share of its range.
SET = """(fields, shares) => fields.forEach((field, i) => {
    if (field.type === "checkbox") field.checked = shares[i] > 0.5;
    else field.value = Math.round(shares[i] * (field.max ?? field.length - 1));
    field.dispatchEvent(new Event("input", { bubbles: true }));
})"""
READ = """(figure) => ({
    call: figure.querySelector(".call").textContent,
    script: figure.querySelector(".script")?.textContent,
    lines: Object.fromEntries([...figure.querySelectorAll(".data")].map((line) => [
        line.parentNode.dataset.name ?? "rates", line.getAttribute("points")])),
})"""


def read(page):
    """The code that a figure shows, and the points of each line that it draws."""
    shown = page.eval_on_selector(".live.ready", READ)
    lines = {
        name: np.array([point.split(",") for point in points.split()], float)
        for name, points in shown["lines"].items()
    }
    return shown | {"lines": lines}


def random_figures(page, seed, trials=TRIALS):
    """Read the figure as it opens, then at random settings, of which a fifth are extremes."""
    rng = random.Random(seed)
    count = page.locator(".controls :is(input, select)").count()
    yield read(page)
    for _ in range(trials):
        shares = [min(max(rng.uniform(-0.125, 1.125), 0), 1) for _ in range(count)]
        page.eval_on_selector_all(".controls :is(input, select)", SET, shares)
        if page.locator(".start").count():
            page.locator(".plane").scroll_into_view_if_needed()
            box = page.locator(".plane").bounding_box()
            x = box["x"] + box["width"] * rng.uniform(0.02, 0.98)
            page.mouse.click(x, box["y"] + box["height"] * rng.uniform(0.02, 0.98))
        yield read(page)


def execute(code, **scope):
    exec(code, scope)
    return scope


def check_rates(shown):
    scheduler = execute(f"import oarlock as ol\n{shown['call']}")["scheduler"]
    rates = []
    for _ in range(schedules.EPOCHS):
        rates.append(scheduler())
        scheduler.step()
    drawn = shown["lines"]["rates"][:, 1]
    assert np.abs(drawn - rates).max() <= TOLERANCE * max(rates), shown["call"]


def agreeing_points(path, other, tolerance=TOLERANCE):
    """For how many points two paths agree. Beyond a distance of 1 the error is relative."""
    for count, (point, twin) in enumerate(zip(path, other, strict=False)):
        if not np.abs(point - twin).max() <= tolerance * max(1, np.abs(point).max()):
            return count
    return min(len(path), len(other))


def points_before_chaos(script, name, path):
    """For how long the package agrees with itself, when it is disturbed by rounding errors."""
    nudged = script.replace("gradient(*w)", "gradient(*w * rng.normal(1, 1e-15, 2))")
    assert nudged != script
    twins = (execute(nudged, rng=np.random.default_rng(seed))["paths"][name] for seed in range(3))
    return min(agreeing_points(path, twin, TOLERANCE / 100) for twin in twins)


def check_paths(shown):
    """Hold each path to the shown script, and return the share of each that agrees with it."""
    scope = execute(shown["script"])
    assert list(scope["paths"]) == list(shown["lines"])
    shares = []
    calls = [f"opt = {call}" for call in shown["call"].split("opt = ")[1:]]
    for call, (name, drawn) in zip(calls, shown["lines"].items(), strict=True):
        assert call.strip() in shown["script"]
        path = scope["paths"][name]
        assert path.dtype == np.float64

        # Every step: the package is given the gradient at each point that is drawn.
        scope["w"] = w = drawn[0].copy()
        exec(call, scope)
        guided = [w.copy()]
        for point in drawn:
            scope["opt"].apply_gradients([(w, scope["gradient"](*point))])
            guided.append(w.copy())
        assert agreeing_points(drawn, guided) == len(drawn), shown["script"]
        assert len(drawn) > problems.STEPS or np.linalg.norm(w) >= 1e3, shown["script"]

        # The script as it stands. A chaotic path grows a rounding error beyond any tolerance.
        agreeing = agreeing_points(drawn, path)
        shares.append(agreeing / max(len(drawn), len(path)))
        if shares[-1] < 1:
            assert agreeing >= points_before_chaos(shown["script"], name, path), shown["script"]
    return shares


def start_of(page):
    return next(iter(read(page)["lines"].values()))[0]


def centre_of(element):
    element.scroll_into_view_if_needed()
    box = element.bounding_box()
    return np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])


@pytest.mark.parametrize("name", SCHEDULERS, ids=lambda name: name.short)
def test_a_curve_agrees_with_the_package_at_random_settings(page, address, name):
    page.goto(f"{address}en/api/{name.path}.html")
    figures = list(random_figures(page, name.short))
    assert len({shown["call"] for shown in figures}) > TRIALS / 2
    for shown in figures:
        check_rates(shown)


@pytest.mark.parametrize("name", OPTIMIZERS, ids=lambda name: name.short)
def test_a_path_agrees_with_the_package_at_random_settings(page, address, name):
    page.goto(f"{address}en/api/{name.path}.html")
    figures = list(random_figures(page, name.short))
    assert len({shown["call"] for shown in figures}) > TRIALS / 2
    assert all(any(p.loss in shown["script"] for shown in figures) for p in problems.PROBLEMS)
    shares = [share for shown in figures for share in check_paths(shown)]
    assert len(shares) == len(figures)
    assert np.median(shares) == 1


def test_the_guide_lays_any_of_the_optimizers_over_one_picture(page, address):
    page.goto(f"{address}en/{CHOOSING}")
    assert len(read(page)["lines"]) > 1
    seen = set()
    for shown in random_figures(page, "guide", trials=8):
        check_paths(shown)
        seen |= set(shown["lines"])
    assert seen == {name.short for name in OPTIMIZERS}


@pytest.mark.parametrize(("path", "check"), [(ADAM, check_paths), (WARMUP, check_rates)])
def test_a_slightly_wrong_evaluator_is_caught(page, site, address, path, check):
    sound = (site / "en/_static/trees.js").read_text("utf-8")
    wrong = sound.replace("=> a / b", "=> a / b * (1 + 1e-7)")
    page.route("**/trees.js*", lambda route: route.fulfill(body=wrong))
    page.goto(f"{address}en/{path}")
    shown = read(page)
    with pytest.raises(AssertionError):
        check(shown)


@pytest.mark.parametrize("name", [*OPTIMIZERS, *SCHEDULERS], ids=lambda name: name.short)
def test_every_parameter_of_the_formula_has_a_control(site, name):
    html = (site / f"en/api/{name.path}.html").read_text("utf-8")
    (run,) = json.loads(BeautifulSoup(html, "html.parser").select_one(".live")["data-live"])["runs"]
    assert {control["parameter"] for control in run["controls"]} >= set(formulas.symbols(name))
    assert all(
        len(control["stops"]) > 1 for control in run["controls"] if control["kind"] != "menu"
    )


def test_a_slider_stops_short_of_a_call_that_is_refused(page, address):
    page.goto(f"{address}en/{WARMUP}")
    page.press("[name=start_lr]", "End")
    page.press("[name=end_lr]", "Home")
    assert read(page)["call"].split()[-3:-1] == ["start_lr=0.08,", "end_lr=0.1,"]


@pytest.mark.parametrize("language", LANGUAGES)
def test_the_keyboard_works_from_disk(page, site, language):
    page.goto(f"{site.as_uri()}/{language}/{ADAM}")
    page.focus(".start")
    for key in ("ArrowRight", "ArrowRight", "ArrowDown", "Tab", "ArrowDown", "Tab", "Tab", "Home"):
        page.keyboard.press(key)
    page.press("[name=amsgrad]", "Space")
    shown = read(page)
    assert start_of(page) == pytest.approx(np.add(problems.START, (0.2, -0.1)))
    assert problems.PROBLEMS[1].loss in shown["script"]
    assert "beta1=0.0," in shown["call"]
    assert "amsgrad=True" in shown["call"]
    check_paths(shown)


def test_the_start_follows_a_mouse_and_stays_in_the_picture(page, address):
    page.goto(f"{address}en/{ADAM}")
    goal = centre_of(page.locator(".surface:not([hidden]) .goal"))
    page.mouse.move(*centre_of(page.locator(".start")))
    page.mouse.down()
    page.mouse.move(*goal, steps=3)
    assert start_of(page) == pytest.approx(problems.VALLEY.minima[0], abs=0.03)
    page.mouse.move(1, goal[1])
    page.mouse.up()
    assert start_of(page)[0] > problems.FRAME.x_range[0]


def test_a_finger_drags_the_start_without_scrolling_and_moves_a_slider(browser, address):
    screen = {"width": 320, "height": 640}
    with browser.new_context(viewport=screen, has_touch=True, is_mobile=True) as context:
        page = context.new_page()
        page.goto(f"{address}en/{ADAM}")
        page.evaluate("async () => { await MathJax.startup.promise; await document.fonts.ready; }")
        goal = centre_of(page.locator(".surface:not([hidden]) .goal"))
        start = centre_of(page.locator(".start"))
        scroll = page.evaluate("scrollY")
        touch = context.new_cdp_session(page)
        for kind, (x, y) in (("Start", start), ("Move", (start + goal) / 2), ("Move", goal)):
            points = [{"x": x, "y": y}]
            touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        assert start_of(page) == pytest.approx(problems.VALLEY.minima[0], abs=0.03)
        assert page.evaluate("scrollY") == scroll
        page.tap("[name=beta1]")
        assert "beta1=0.9," not in read(page)["call"]


def test_the_copy_button_gives_the_call_that_matches_the_sliders(page, address):
    page.goto(f"{address}en/{WARMUP}")
    page.press("[name=warmup_steps]", "ArrowRight")
    page.click(".live .copy")
    copied = page.evaluate("navigator.clipboard.readText()")
    assert "warmup_steps=21" in copied
    check_rates(read(page) | {"call": copied})


def test_without_javascript_a_still_picture_shows(browser, address):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        for path in (ADAM, WARMUP, CHOOSING):
            page.goto(f"{address}en/{path}")
            assert page.locator(".live .data").first.is_visible()
            assert not page.locator(".live :is(input, select, button, pre):visible").count()


@pytest.mark.parametrize("short", sorted(formulas.NOT_EXECUTED))
def test_a_formula_that_is_not_executed_has_a_still_picture(page, address, short):
    (name,) = (each for each in public.optimizers() + public.schedulers() if each.short == short)
    page.goto(f"{address}en/api/{name.path}.html")
    assert page.locator("figure .data").is_visible()
    assert not page.locator(".live").count()


@pytest.mark.parametrize("path", [ADAM, WARMUP, CHOOSING])
def test_a_live_page_is_sound_on_the_narrowest_phone(page, address, path):
    page.set_viewport_size({"width": 320, "height": 640})
    assert not crawl.faults(page, f"{address}en/{path}")
    for field in page.locator(".start").all():
        for _ in range(40):
            field.press("ArrowRight")
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_both_evaluators_give_each_operation_the_same_meaning(page, address):
    page.goto(f"{address}en/{ADAM}")
    scope = {"a": [2.5, 0, -1.5, 3], "b": [2, 0, 4, 3], "c": 2.25}
    arrays = {name: np.array(value) for name, value in scope.items()}
    counts = {"undefined": 0, "infinity": 0, "max": 3, "min": 3, "clip": 3, "if": 3}
    for name, operation in trees.OPERATIONS.items():
        count = operation.nin if isinstance(operation, np.ufunc) else counts.get(name, 1)
        program = [("x", [name, *"abc"[:count]])]
        drawn = page.evaluate("([program, scope]) => Trees.run(program, scope).x", [program, scope])
        trees.run(program, arrays)
        np.testing.assert_allclose(drawn, arrays["x"], rtol=1e-14, err_msg=name)


def test_a_restart_falls_on_the_right_epoch_though_logarithms_round(page, address):
    page.goto(f"{address}en/api/oarlock.optimizer.lr.CosineAnnealingWarmRestarts.html")
    for factor in range(int(page.get_attribute("[name=T_mult]", "max")) + 1):
        page.fill("[name=T_mult]", str(factor))
        for length in range(3):
            page.fill("[name=T_0]", str(length))
            check_rates(read(page))
