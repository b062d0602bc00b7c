"""The plugin that reports known limits, counts and errors."""

import os
import re
import subprocess
import sys

from support import TESTS

SUITE = """
from reporting import counts, meet_known_limit, note_error

def test_limit_then_fault():
    meet_known_limit("rounding")
    counts["draws"] += 2
    note_error("output", 0.7, 0.5)
    assert False

def test_limit():
    meet_known_limit("rounding")
    counts["draws"] += 3

def test_plain():
    note_error("output", 0.3, 0.5)
    note_error("output", 0.1, 0.5)
"""


def test_a_run_reports_what_its_tests_measured(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    command = [sys.executable, "-m", "pytest", "-p", "reporting", "--color=no", "--largest-errors=errors.txt"]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed, 1 xfailed" in output and "FAILED test_suite.py::test_limit_then_fault" in output
    assert re.search(r"^ +5 draws$", output, re.M)
    row = (tmp_path / "errors.txt").read_text().splitlines()[1].split()
    assert row == ["output", "5.0e-01", "2", "5.0e-01", "7.0e-01", "7.0e-01", "test_suite.py::test_limit_then_fault"]
