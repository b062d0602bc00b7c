"""The report that the owner of another card sends in."""

import sys

from miniature import REPOSITORY

from tools.card_report import MOST_LINES, Part, parts_for, write_report


def python(code):
    return [sys.executable, "-c", code]


def test_a_failure_is_reported_and_stops_nothing(tmp_path):
    file = tmp_path / "report.md"
    parts = [
        Part("Tests", python("import sys; print('1 failed'); sys.exit('an illegal access')")),
        Part("Toolkit", [str(tmp_path / "absent")], is_optional=True),
        Part("Scan", python(f"print('an illegal access' in open({str(file)!r}).read(), 'so far')")),
    ]
    assert write_report(parts, file) == ["Tests"]
    _, tests, toolkit, scan = file.read_text().split("\n## ")
    assert all(words in tests for words in ("Failed", "1 failed", "an illegal access"))
    assert "cannot run" in toolkit
    assert "Succeeded" in scan
    assert "True so far" in scan


def test_a_long_output_keeps_its_end_and_names_no_folder(tmp_path):
    file = tmp_path / "report.md"
    code = "import os, pathlib; print('line\\n' * 1000, os.path.abspath('tests'), pathlib.Path.home() / 'torch')"
    write_report([Part("Tests", python(code))], file)
    lines = file.read_text().splitlines()
    assert lines[-2].split() == ["./tests", "~/torch"]
    assert lines.count("line") == MOST_LINES - 1


def test_the_benchmarks_that_it_runs_exist():
    scripts = [word for part in parts_for([]) for word in part.command if word.endswith(".py")]
    assert [(REPOSITORY / script).is_file() for script in scripts] == [True, True]
