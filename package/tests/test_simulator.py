import re
from pathlib import Path

from tests import gpu_suite
from tests.processes import python


def test_the_gpu_tests_pass_on_the_simulator():
    folder = Path(__file__).parent
    table = python(folder / "gpu_suite.py", NUMBA_ENABLE_CUDASIM="1", timeout=900)
    passed = re.findall(r"^(test_\w+) +ok +\d+ s +\d+ passed$", table, re.MULTILINE)
    assert sorted(passed) == sorted(file.stem for file in folder.glob("gpu/test_*.py"))


def test_a_file_that_hangs_is_stopped_and_reported(tmp_path, capsys):
    file = tmp_path / "test_hang.py"
    file.write_text("import time\n\ndef test_hang():\n    time.sleep(600)\n")
    assert not gpu_suite.run([], file, [], timeout=0.5)
    assert re.search(r"^test_hang +FAILED .* timed out$", capsys.readouterr().out, re.MULTILINE)
