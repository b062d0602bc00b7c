"""What the benchmarks share: their common flags, loading the package, and printing and recording rows."""

import argparse
import functools
import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any, Callable, Optional

import torch
from kernels import get_kernel
from records import Row, file_of, record


def make_parser(description: Optional[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument("--record", action="store_true", help="update this card's records in benchmarks/results")
    return parser


@functools.cache
def load_package() -> Any:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    os.environ.setdefault("LOCAL_KERNELS", f"org/mamba3={Path(__file__).resolve().parents[1]}")
    torch.manual_seed(0)
    return get_kernel("org/mamba3", version=1, trust_remote_code=True)


def installed(module: str, name: str) -> Optional[Callable[..., Any]]:
    try:
        return getattr(importlib.import_module(module), name)
    except ImportError:
        return None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Report:
    """Prints rows as a table, and saves each as it comes, so that an interrupted run loses none."""

    def __init__(self, benchmark: str, columns: dict[str, str], args: argparse.Namespace, case_width: int = 9) -> None:
        """`columns` has the format of each field that is printed."""
        card, release = torch.cuda.get_device_name(), ".".join(torch.__version__.split(".")[:2])
        self.software = f"torch {release}, CUDA {torch.version.cuda}"
        self.json_file, self.records_file = args.json, file_of(benchmark, card) if args.record else None
        self.columns, self.case_width = columns, case_width
        self.rows: list[Row] = []
        print(f"{card}, {self.software}")
        self.print_line({name: name for name in columns})

    def print_line(self, cells: dict[str, str]) -> None:
        widths = {name: self.case_width if name == "case" else max(9, len(name)) for name in self.columns}
        print("  ".join(cells.get(name, "-").rjust(width) for name, width in widths.items()), flush=True)

    def add(self, row: Row) -> None:
        self.print_line({name: format(row[name], form) for name, form in self.columns.items() if name in row})
        self.rows.append(row)
        if self.json_file:
            self.json_file.write_text(json.dumps(self.rows, indent=1) + "\n")
        if self.records_file:
            record(self.records_file, {**row, "software": self.software})
