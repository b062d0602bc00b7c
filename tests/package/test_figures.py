"""The manual's times are the recorded ones, and recording keeps what it does not measure."""

import importlib.util
import re
import sys

import pytest
import torch
from support import PROJECT

TIME = re.compile(r"\d (?:us|ms)\b|[|,] (?:us|ms)\b")


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(PROJECT / "benchmarks")
    return importlib.import_module


def test_the_pages_have_the_recorded_figures(load):
    write_docs, places = load("write_docs"), []
    for page in write_docs.PAGES:
        text = page.read_text(encoding="utf-8")
        assert text == write_docs.with_figures(text), "run benchmarks/write_docs.py"
        assert not TIME.findall(write_docs.PLACE.sub("", text)), f"{page.name} has a time that is not recorded"
        places += write_docs.PLACE.findall(text)
    assert sorted(places) == sorted(write_docs.BLOCKS)


def test_the_chart_has_the_recorded_figures(load, tmp_path):
    def labels(file):
        return re.findall(r">([\d.]+x)</text>", file.read_text(encoding="utf-8"))

    chart = load("chart")
    chart.write_chart(tmp_path / "chart.svg")
    assert labels(chart.CHART) == labels(tmp_path / "chart.svg"), "run benchmarks/write_docs.py"
    assert len(labels(chart.CHART)) == 20


def test_no_other_page_has_a_time():
    pages = [page for page in (PROJECT / "CARD.md", *PROJECT.glob("docs/*.md")) if page.name != "performance.md"]
    assert [page.name for page in pages if TIME.search(page.read_text(encoding="utf-8"))] == []


def test_recording_one_side_keeps_the_other_and_marks_it(load, tmp_path):
    records, tables, file = load("records"), load("tables"), tmp_path / "card" / "layer.json"
    other = {"case": "forward", "rank": 4, "us": 70.0}

    def first_line():
        rows = records.read(file)
        assert rows[1:] == [other]
        text = tables.table("us", rows, tables.by_case(rows), tables.RANKS, [tables.US, *tables.OFFICIAL])
        return text.splitlines()[2]

    records.record(file, {"case": "forward", "rank": 1, "us": 50.0, "official us": 100.0, "speedup": 2.0})
    records.record(file, other)
    assert first_line() == "| forward | 50 | 100 | 2.0x | 70 |"
    records.record(file, {"case": "forward", "rank": 1, "us": 25.0})
    assert first_line() == "| forward | 25 | 100† | 4.0x | 70 |"
    records.record(file, {"case": "forward", "rank": 1, "us": 20.0, "official us": 120.0})
    assert first_line() == "| forward | 20 | 120 | 6.0x | 70 |"


def test_another_card_has_records_of_its_own(load):
    records = load("records")
    assert records.file_of("scan", "NVIDIA H200") == records.RESULTS / "h200" / "scan.json"


def test_a_table_from_the_second_card_says_so_until_the_first_has_it(load, monkeypatch, tmp_path):
    records, tables = load("records"), load("tables")
    monkeypatch.setattr(records, "RESULTS", tmp_path)
    row = {"batch": 1, "state": "float32", "rank": 1, "us": 4.0}
    records.record(records.file_of("step"), row)
    records.record(records.file_of("step", records.SECOND_CARD), {**row, "us": 3.0, "ring us": 5.0})
    assert tables.ring().splitlines()[::2] == [
        "| Batch and `ssm`, us (H200) | a step | with a ring |",
        "| 1, float32, SISO | 3 | 5 |",
    ]
    records.record(records.file_of("step"), {**row, "ring us": 6.0})
    assert "H200" not in tables.ring()
    assert tables.ring().endswith("| 4 | 6 |")


def test_a_benchmark_without_records_leaves_a_note(load, monkeypatch, tmp_path):
    monkeypatch.setattr(load("records"), "RESULTS", tmp_path)
    assert load("tables").ring() == "Not measured yet."


def test_each_recorded_run_has_flags_that_its_benchmark_takes(load, monkeypatch):
    record_all = load("record_all")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, package=None: None)
    for command in set(record_all.RUNS.values()) - {"trainer"}:  # which needs transformers
        with pytest.raises(SystemExit, match="needs a CUDA device"):
            record_all.succeeds(command)


def test_a_run_that_fails_is_named_and_stops_no_other(load, monkeypatch):
    flags = []
    monkeypatch.setattr(load("layer"), "main", lambda: 1 / 0)
    monkeypatch.setattr(load("model"), "main", lambda: flags.extend(sys.argv[1:]))
    monkeypatch.setattr(sys, "argv", ["record_all.py", "layer", "generate"])
    with pytest.raises(SystemExit, match=r"only in part: layer$"):
        load("record_all").main()
    assert flags == ["--ops", "generate", "--record"]
