import pytest
from babel.messages.catalog import Catalog

from docs import translate
from doctests import translations

ENGLISH = "The rate :math:`\\eta` is used by ``step`` in every call."
HAN = "\u4e2d"
GOOD = f"{HAN} :math:`\\eta` {HAN} ``step``\u3002"


def problems(*messages, flags=()):
    template, catalog = Catalog(), Catalog()
    template.add(ENGLISH)
    for english, chinese in messages:
        catalog.add(english, chinese, flags=flags)
    return "\n".join(translations.problems(template, catalog))


def test_the_catalog_is_complete_and_sound(template):
    catalogs = translations.read(template), translations.read(translations.CATALOG)
    if found := list(translations.problems(*catalogs)):
        advice = f"{len(found)} entries need work; `make translations` lists them all"
        pytest.fail("\n".join([*found[:20], advice]), pytrace=False)


def test_a_sound_translation_passes():
    assert not problems((ENGLISH, GOOD))


def test_a_missing_fuzzy_or_obsolete_entry_fails():
    assert problems().startswith("missing")
    assert problems((ENGLISH, "")).startswith("missing")
    assert problems((ENGLISH, GOOD), flags=["fuzzy"]).startswith("fuzzy")
    assert problems((ENGLISH, GOOD), ("Gone.", HAN)).startswith("obsolete")


def test_english_copied_as_its_own_translation_fails():
    assert problems((ENGLISH, ENGLISH)).startswith("left in English")


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("``step``", "step"),
        ("``step``", "``stop``"),
        ("``step``", "``step`"),
        ("\\eta", "\\beta"),
        (" :math:", ":math:"),
        ("\u3002", "\uff08"),
    ],
)
def test_broken_markup_fails(right, wrong):
    assert problems((ENGLISH, GOOD.replace(right, wrong))).startswith("markup")


def test_translators_work_on_disjoint_parts_and_a_broken_line_is_refused(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(translations, "CATALOG", tmp_path / "docs.po")
    translations.CATALOG.write_text(
        "".join(f'msgid "Use ``{word}``."\nmsgstr ""\n\n' for word in "ab"), "utf-8"
    )
    keys = []
    for part in ("1/2", "2/2"):
        translate.todo(part)
        (line,) = capsys.readouterr().out.splitlines()
        keys.append(line.split()[0])
    (tmp_path / "done").write_text("".join(f"{key} {HAN} ``a``\n" for key in keys), "utf-8")
    with pytest.raises(SystemExit, match=f"{keys[1]} markup lost"):
        translate.merge(tmp_path / "done")
    merged = [message.string for message in translations.read(translations.CATALOG) if message.id]
    assert merged == [f"{HAN} ``a``", ""]
