"""The recorded results: results/CARD/BENCHMARK.json, a list with one row for each case.

A row has the fields that name its case, our figures, and the `software` that they were measured with. A peer's figures
start with its name, as in `official us`. `official run` is `same` if they were measured beside ours, else `separate`.
"""

import json
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).resolve().parent / "results"
DOCUMENTED_CARD = "NVIDIA H100 80GB HBM3"
SECOND_CARD = "NVIDIA H200"  # for tables that the first has no rows for
CASE_FIELDS = ("op", "case", "batch", "state", "rank", "pass", "path", "dtype")
PASSES = ("forward", "fwd + bwd")
PEERS = ("official", "torch")

Row = dict[str, Any]


def file_of(benchmark: str, card: str = DOCUMENTED_CARD) -> Path:
    return RESULTS / "-".join(card.lower().removeprefix("nvidia ").split()) / f"{benchmark}.json"


def read(file: Path) -> list[Row]:
    return json.loads(file.read_text()) if file.exists() else []


def case_of(row: Row) -> tuple[Any, ...]:
    return tuple(row.get(name) for name in CASE_FIELDS)


def figures_of(peer: str, row: Row) -> Row:
    return {name: value for name, value in row.items() if name.startswith(f"{peer} ")}


def record(file: Path, measured: Row) -> None:
    """Put a row in the place of its case's. A peer that was not measured this time keeps its figures."""
    rows = {case_of(row): row for row in read(file)}
    row = {name: float(f"{value:.6g}") if isinstance(value, float) else value for name, value in measured.items()}
    row.pop("speedup", None)  # it would go stale when one side is measured again
    for peer in PEERS:
        if figures_of(peer, row):
            row[f"{peer} run"] = "same"
        elif earlier := figures_of(peer, rows.get(case_of(row), {})):
            row.update({**earlier, f"{peer} run": "separate"})
    rows[case_of(row)] = row
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("[\n" + ",\n".join(map(json.dumps, rows.values())) + "\n]\n")
