"""`make sanitize` needs a card. This keeps its cases from going stale without one, and tests its verdicts."""

import pytest
import torch
from sanitize.case import TOOLS
from sanitize.drivers import DRIVERS
from sanitize.run import check_all, failure
from sanitize.scan_cases import SPLIT
from support import m3

NO_ERRORS = "========= ERROR SUMMARY: 0 errors\n"


@pytest.mark.parametrize("driver", DRIVERS)
def test_the_small_cases_run_on_the_torch_path(driver):
    assert {tool for case in DRIVERS[driver] for tool in case.tools} == set(TOOLS)
    for case in DRIVERS[driver]:
        if "racecheck" in case.tools:
            case.run("cpu")


@pytest.mark.parametrize("path", ["hopper", "portable"])
@pytest.mark.parametrize("spec", SPLIT, ids=["dense", "packed"])
def test_the_cases_for_split_sequences_are_long_enough(path, spec):
    lengths = spec.get("lengths")
    plan = m3.dispatch(
        "forward",
        batch=1,
        seqlen=sum(lengths) if lengths else spec["seqlen"],
        sequences=len(lengths) if lengths else None,
        nheads=spec["nheads"],
        headdim=spec.get("headdim", 64),
        d_state=128,
        num_angles=32,
        mimo_rank=spec.get("rank", 1),
        dtype=torch.bfloat16,
        path=path,
        capability=(9, 0),
    )
    assert plan.segments > 1


@pytest.mark.parametrize(
    ("status", "output", "reason"),
    [
        (0, NO_ERRORS, None),
        (0, "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)\n", None),
        (1, "========= ERROR SUMMARY: 10 errors\n", "10 errors"),
        (
            0,
            "========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)\n",
            "1 hazard displayed (0 errors, 1 warning)",
        ),
        (1, f"ValueError: the driver broke\n{NO_ERRORS}", "exit status 1"),
        (0, "", "compute-sanitizer printed no summary"),
    ],
    ids=["clean", "no_race", "errors", "warning", "crash", "silence"],
)
def test_any_report_fails_a_run(status, output, reason):
    assert failure(status, output) == reason


def test_one_report_fails_the_whole_and_stops_no_other_run(tmp_path):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text(
        '#!/bin/sh\ncase "$*" in *"norm racecheck") count=3;; *) count=0;; esac\n'
        'echo "========= ERROR SUMMARY: $count errors"\n'
    )
    sanitizer.chmod(0o755)
    assert check_all(sanitizer, ["memcheck"], ["norm", "conv"], tmp_path / "clean", jobs=2)
    assert not check_all(sanitizer, TOOLS, ["norm", "conv"], tmp_path / "race", jobs=2)
    assert len(list((tmp_path / "race").iterdir())) == 8
