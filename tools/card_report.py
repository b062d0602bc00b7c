"""Run the kernels' tests and benchmarks on this machine's card, and write one file that its owner can send in.

It uses the build that LOCAL_KERNELS names, or else the checkout's. `make report` builds that first.
"""

from __future__ import annotations

import argparse
import platform
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from .builder.project import CHECKOUT

MOST_LINES = 300  # of a part's output. The summary of a test run is at its end

DESCRIBE_CARD = """
import torch
card = torch.cuda.get_device_properties(0)
print(f"{card.name}: compute capability {card.major}.{card.minor}, {card.multi_processor_count} SMs")
print(f"torch {torch.__version__}, CUDA {torch.version.cuda}")
"""


class Part(NamedTuple):
    title: str
    command: list[str]
    is_optional: bool = False  # it describes the machine, and its failure is none of the kernels'


def parts_for(pytest_arguments: list[str]) -> list[Part]:
    python, card_fields = sys.executable, "name,driver_version,memory.total,power.limit"
    return [
        Part("Card", [python, "-c", DESCRIBE_CARD]),
        Part("Driver", ["nvidia-smi", f"--query-gpu={card_fields}", "--format=csv"], is_optional=True),
        Part("Toolkit", ["nvcc", "--version"], is_optional=True),
        Part("Source", ["git", "describe", "--always", "--dirty"], is_optional=True),
        Part("Tests", [python, "-m", "pytest", "-m", "gpu", "-q", "--tb=line", "-rfE", *pytest_arguments]),
        Part("Scan", [python, "benchmarks/scan.py", "--cases", "train", "1.5b", "long", "packed", "short"]),
        Part("Step", [python, "benchmarks/step.py", "--batches", "1", "16"]),
    ]


def run_part(part: Part) -> tuple[bool, list[str]]:
    """Whether it succeeded, and its output, which is also printed as it comes."""
    lines = []
    try:
        with subprocess.Popen(
            part.command, cwd=CHECKOUT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        ) as process:
            for line in process.stdout or []:
                print(line, end="", flush=True)
                lines.append(line.rstrip())
    except OSError as error:
        return False, [f"cannot run {part.command[0]}: {error.strerror}"]
    return process.returncode == 0, lines


def without_folders(text: str) -> str:
    """They would tell the owner's name."""
    for folder, name in ((CHECKOUT, "."), (Path.home(), "~")):
        text = text.replace(f"{folder}/", f"{name}/")
    return text


def write_report(parts: list[Part], file: Path) -> list[str]:
    """Runs every part, whatever fails, and saves after each. Returns the titles of those that failed."""
    text, failed = f"# mamba3 on this card\n\nPython {platform.python_version()} on {platform.machine()}.\n", []
    file.write_text(text, encoding="utf-8")
    for part in parts:
        print(f"== {part.title}", flush=True)
        start = time.monotonic()
        succeeded, lines = run_part(part)
        if not succeeded and not part.is_optional:
            failed.append(part.title)
        if len(lines) > MOST_LINES:
            lines = [f"[{len(lines) - MOST_LINES} earlier lines are left out]", *lines[-MOST_LINES:]]
        verdict = f"{'Succeeded' if succeeded else 'Failed'} after {time.monotonic() - start:.0f} s."
        text += without_folders("\n".join(["", f"## {part.title}", "", verdict, "", "```text", *lines, "```", ""]))
        file.write_text(text, encoding="utf-8")
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.card_report", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("card-report.md"))
    parser.add_argument("--pytest", type=shlex.split, default=[], metavar="'...'", help="folders and options")
    arguments = parser.parse_args()
    try:
        failed = write_report(parts_for(arguments.pytest), arguments.output)
    except OSError as error:
        sys.exit(f"error: cannot write {arguments.output}: {error.strerror}")
    print(f"Wrote {arguments.output}. Please send it in, whether or not all went well.")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
