import pytest

from doctests import examples
from doctests.examples import Session

pytest_plugins = ["pytester"]

# Lightning warns of its own use of torch, and gives advice. Oarlock's warnings are RuntimeWarnings.
PEER = [
    pytest.mark.peer,
    pytest.mark.filterwarnings("ignore::FutureWarning:lightning.*"),
    pytest.mark.filterwarnings("ignore::UserWarning:lightning.*"),
    pytest.mark.filterwarnings("ignore:To copy construct:UserWarning:paddle.*"),  # its Model.fit
]


@pytest.mark.parametrize(
    "session",
    [
        pytest.param(each, id=each.name, marks=PEER if each.needs_peer else [])
        for each in examples.sessions()
    ],
)
def test_example_prints_what_it_shows(session):
    if report := examples.failures(session):
        pytest.fail(report, pytrace=False)


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("1.9", "1."),
        ("0.14", "0.1"),
        ("1e-9", "0.0"),
        ("-0.5", "0.5"),
        ("0.12345679", "0.12345678"),
        ("1.0", "1"),
        ("True", "1"),
        ("0.123", "0.1..."),
        ("print('array([1.], dtype=float32)')", "array([1.])"),
        ("print('float32')", "float64"),
        ("1 / 0", "0"),
        ("1  # doctest: +SKIP", "2"),
        ("int('x')", "Traceback (most recent call last):\nValueError: another message"),
    ],
)
def test_a_wrong_or_skipped_output_fails(code, shown):
    assert examples.failures(Session("planted", f">>> {code}\n{shown}\n"))


def test_rounding_in_the_last_bits_passes():
    assert not examples.failures(Session("planted", ">>> [0.1 + 0.2, 2.0]\n[0.3, 2.  ]\n"))


@pytest.mark.parametrize(
    "markdown",
    [
        "```python\nx = 1\n```",
        "```text\n>>> 1\n1\n```",
        "```\nimport oarlock\n```",
        "```pycon\nx = 1\n>>> x\n1\n```",
        "Some text.\n\n>>> 1\n1",
        "Some text.\n\n    >>> 1\n    1",
    ],
)
def test_python_that_a_page_shows_without_running_is_refused(markdown):
    with pytest.raises(ValueError, match="pycon fence"):
        examples.from_markdown("planted.md", markdown)


def test_a_pages_fences_share_one_namespace_and_report_their_own_lines():
    page = "```pycon\n>>> x = 2\n```\n\nText.\n\n```pycon\n>>> x\n{}\n```\n"
    assert not examples.failures(examples.from_markdown("planted.md", page.format(2)))
    assert "line 8" in examples.failures(examples.from_markdown("planted.md", page.format(3)))


def test_only_an_import_of_a_peer_defers_an_example():
    assert Session("planted", ">>> import torch\n").needs_peer
    assert Session("planted", ">>> import oarlock.torch as optim\n").needs_peer
    assert not Session("planted", "As in torch:\n\n>>> 1  # import torch\n1\n").needs_peer


def test_a_skipped_gate_fails(pytester):
    pytester.makeconftest("from doctests.conftest import pytest_runtest_makereport")
    pytester.makepyfile("import pytest\ndef test_peer(): pytest.importorskip('no_such_peer')")
    pytester.runpytest().assert_outcomes(failed=1)
