import re
from pathlib import Path

from tests.processes import python


def test_the_gpu_tests_pass_on_the_simulator():
    folder = Path(__file__).parent
    table = python(folder / "gpu_suite.py", NUMBA_ENABLE_CUDASIM="1", timeout=900)
    passed = re.findall(r"^(test_\w+) +ok +\d+ s +\d+ passed$", table, re.MULTILINE)
    assert passed == sorted(file.stem for file in folder.glob("gpu/test_*.py"))
