import re
import shutil
import subprocess
import sys

import pytest

import oarlock as ol
from doctests import public, translations
from oarlock import _docstrings, _help


def printed(capsys, *args, **kwargs):
    ol.help(*args, **kwargs)
    return capsys.readouterr().out


def test_help_reads_the_catalog_as_babel_does():
    sound = [m for m in translations.read(translations.CATALOG) if m.id and not m.fuzzy]
    assert _help._chinese() == {" ".join(m.id.split()): " ".join(m.string.split()) for m in sound}


def test_help_asks_for_no_sentence_that_the_site_lacks(template, monkeypatch, capsys):
    asked = set()
    monkeypatch.setattr(_help, "_in_chinese", lambda text: asked.add(text) or text)
    for name in public.documented():
        assert name.short in printed(capsys, name.value, lang="zh") or name.owner
    known = {" ".join(message.id.split()) for message in translations.read(template)}
    prose = {" ".join(text.split()) for text in asked if re.search(r"\b[a-z]+ [a-z]{2,}\b", text)}
    assert prose - known == set()


def test_help_in_chinese_translates_the_prose_and_keeps_the_code(capsys):
    english, chinese = (printed(capsys, ol.help, lang=lang) for lang in ("en", "zh"))
    assert _docstrings.summary(ol.help.__doc__) in english
    assert not re.search("Print the|Parameters|Examples|default|``", chinese)
    assert re.findall(">>> .*", english) == re.findall(">>> .*", chinese)


def test_an_instance_stands_for_its_class_which_lists_its_methods(capsys):
    text = printed(capsys, ol.optimizer.lr.StepDecay(0.1, 5))
    assert text.startswith("StepDecay(learning_rate, step_size, gamma=0.1")
    assert "\n    get_lr\n" in text


def test_help_refuses_another_language_and_a_name():
    with pytest.raises(ValueError, match="'en' or 'zh', got 'fr'"):
        ol.help(ol.seed, lang="fr")
    with pytest.raises(TypeError, match="the object itself"):
        ol.help("seed")


def built(kind, source, folder):
    """Build a wheel, an sdist or an editable wheel as pip would, and unpack it in a new folder."""
    program = f"import sys, hatchling.build as b; print(b.build_{kind}(sys.argv[1]))"
    name = subprocess.check_output([sys.executable, "-c", program, folder], cwd=source, text=True)
    archive = folder / name.strip()
    if kind == "sdist":
        shutil.unpack_archive(archive, folder, filter="data")
        return folder / archive.name.removesuffix(".tar.gz")
    shutil.unpack_archive(archive, folder / kind, format="zip")
    return folder / kind


@pytest.mark.parametrize("kinds", ["wheel", "sdist wheel", "editable"])
def test_an_installed_package_speaks_chinese_and_takes_a_step(kinds, tmp_path):
    site = public.ROOT
    for kind in kinds.split():
        site = built(kind, site, tmp_path)
    script = """if True:
        import site, sys
        others, sys.path = sys.path, []
        site.addsitedir(sys.argv[1])
        sys.path += others
        import numpy as np, oarlock as ol
        w = np.ones(2)
        ol.optimizer.SGD(0.5, parameters=[w]).apply_gradients([(w, np.ones(2))])
        print(ol.__file__, w)
        ol.help(ol.help, lang="zh")
    """
    command = [sys.executable, "-X", "utf8", "-c", script, site]
    text = subprocess.check_output(command, cwd=tmp_path, encoding="utf-8")
    home = public.ROOT / "package" if kinds == "editable" else site
    assert text.startswith(f"{home / 'oarlock/__init__.py'} [0.5 0.5]")
    assert translations.HAN.search(text)


def test_the_sources_hold_no_symlink_since_some_checkouts_cannot():
    folders = [public.ROOT / name for name in ("package", "docs", "doctests", "locales", ".ci")]
    paths = [path for folder in folders for path in folder.rglob("*")]
    assert len(paths) > 100
    assert [path for path in paths if path.is_symlink()] == []
