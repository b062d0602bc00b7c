"""A pytest plugin for what tests measure: the limits that they meet, counts, and their largest errors.

Measurements travel in the tests' reports, so the summary is whole under pytest-xdist too. This module lies outside
`support` because it must load without a build.
"""

import statistics
from collections import Counter, defaultdict
from pathlib import Path

import pytest

known_limits = []
counts = Counter()
_largest_errors = {}


def meet_known_limit(reason):
    """Report the test as an expected failure if it passes. `pytest.xfail` would skip the assertions still to come."""
    known_limits.append(reason)


def note_error(kind, found, bound):
    _largest_errors[kind] = max(_largest_errors.get(kind, (0.0, bound)), (found, bound))


def pytest_addoption(parser):
    parser.addoption("--largest-errors", metavar="FILE", type=Path, help="write how near each file came to each bound")


def pytest_configure(config):
    config.pluginmanager.register(Summary())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    for measurements in (known_limits, counts, _largest_errors):
        measurements.clear()
    try:
        yield
    finally:
        if counts:
            item.user_properties.append(("counts", dict(counts)))
        if item.config.getoption("largest_errors"):
            item.user_properties.append(("errors", dict(_largest_errors)))
    if known_limits:
        pytest.xfail("\n".join(known_limits))


class Summary:
    def __init__(self):
        self.counts, self.errors = Counter(), defaultdict(list)

    def pytest_runtest_logreport(self, report):
        if report.when == "call":
            properties, (file, _, test) = dict(report.user_properties), report.nodeid.partition("::")
            self.counts.update(properties.get("counts", {}))
            for kind, (found, bound) in properties.get("errors", {}).items():
                self.errors[kind, bound, file].append((found, test))

    def pytest_terminal_summary(self, terminalreporter, config):
        if self.counts:
            terminalreporter.section("counts")
            for what, count in sorted(self.counts.items()):
                terminalreporter.write_line(f"{count:6} {what}")
        if (file := config.getoption("largest_errors")) and not hasattr(config, "workerinput"):
            file.write_text("".join(f"{line}\n" for line in self.table_of_errors()))

    def table_of_errors(self):
        """Each test enters with its largest error."""
        yield f"{'kind':46} {'bound':7} {'tests':>5} {'median':7} {'9 in 10':7} {'largest':7} where"
        for (kind, bound, file), entries in sorted(self.errors.items()):
            errors, (largest, test) = sorted(found for found, _ in entries), max(entries)
            spread = f"{statistics.median(errors):<7.1e} {errors[len(errors) * 9 // 10]:<7.1e} {largest:<7.1e}"
            yield f"{kind:46} {bound:.1e} {len(errors):5} {spread} {file}::{test}"
