"""Run the kernels under compute-sanitizer, a process for each tool and driver, and fail on any report.

`make sanitize` builds the variant that racecheck needs, and calls this with tests/ on PYTHONPATH.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from support import PROJECT, m3

from .case import TOOLS
from .drivers import DRIVERS

# Each run needs a port of its own, and by default only ten are tried.
COMMON_FLAGS = ["--error-exitcode", "1", "--show-backtrace", "device", "--max-connections", "64"]
OUR_KERNELS = ["--kernel-name", "kns=mamba3"]
BARRIERS = ["--num-cuda-barriers", "32"]  # the hopper sweep has 23
TOOL_FLAGS = {
    "racecheck": OUR_KERNELS + BARRIERS,
    "synccheck": OUR_KERNELS + BARRIERS,
    "initcheck": [],  # it has to see torch's kernels write the inputs
    "memcheck": OUR_KERNELS,
}
SUMMARY = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (.*)", re.M)


def failure(status, output):
    """Why a run failed, or None. The status alone would let racecheck's warnings through."""
    summaries = SUMMARY.findall(output)
    if reports := [summary for summary in summaries if re.search("[1-9]", summary)]:
        return reports[0]
    if status != 0:
        return f"exit status {status}"
    return None if summaries else "compute-sanitizer printed no summary"


def check(sanitizer, tool, driver, logs):
    command = [sanitizer, "--tool", tool, *COMMON_FLAGS, *TOOL_FLAGS[tool]]
    command += [sys.executable, "-m", "sanitize.drivers", driver, tool]
    # Without the caching allocator, an access past a tensor is past its allocation, and a new tensor is unwritten.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    log, start = logs / f"{tool}-{driver}.log", time.monotonic()
    with log.open("w") as file:
        status = subprocess.run(command, env=environment, stdout=file, stderr=file, check=False).returncode
    reason = failure(status, log.read_text(errors="replace"))
    verdict = f"FAILED: {reason}. See {log}" if reason else "clean"
    print(f"{tool:9}  {driver:11}  {time.monotonic() - start:4.0f} s  {verdict}", flush=True)
    return reason is None


def check_all(sanitizer, tools, drivers, logs, jobs):
    logs.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(jobs) as pool:
        runs = [pool.submit(check, sanitizer, tool, driver, logs) for driver in drivers for tool in tools]
    return all(run.result() for run in runs)


def drivers_for_card():
    if not torch.cuda.is_available():
        sys.exit("error: compute-sanitizer needs a CUDA device")
    sizes = {"batch": 1, "seqlen": 64, "nheads": 1, "headdim": 64, "d_state": 128, "num_angles": 32}
    plan = m3.dispatch("forward", **sizes, dtype=torch.bfloat16, device="cuda")
    if plan.path == "torch":
        sys.exit(f"error: no kernel would run: {plan.reason}")
    return [driver for driver in DRIVERS if driver != "hopper" or plan.path == "hopper"]


def main():
    parser = argparse.ArgumentParser(prog="python -m sanitize.run", description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--drivers", nargs="+", choices=DRIVERS, help="default: all that the card can run")
    parser.add_argument("--logs", type=Path, default=PROJECT / ".cache" / "sanitize" / "logs")
    parser.add_argument("-j", "--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    arguments = parser.parse_args()
    if not (sanitizer := shutil.which("compute-sanitizer")):
        sys.exit("error: compute-sanitizer, which comes with the CUDA toolkit, is not on PATH")
    runnable = drivers_for_card()
    if not check_all(sanitizer, arguments.tools, arguments.drivers or runnable, arguments.logs, arguments.jobs):
        sys.exit(1)


if __name__ == "__main__":
    main()
