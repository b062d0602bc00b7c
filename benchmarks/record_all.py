"""Record the manual's figures in one process, which spares each benchmark the start of torch and of the card.

    python benchmarks/record_all.py [scan step] [--seconds 300]

A run that fails does not stop the others. Afterwards, write_docs.py puts the figures on the pages.
"""

import argparse
import gc
import importlib
import importlib.util
import math
import subprocess
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

import torch

SCAN_CASES = "--cases train 1.5b long packed short"
# The headline's come first.
RUNS = {
    "scan": "scan",
    "layer": "layer",
    "training": "training",
    "step": "step",
    "options": "options",
    "cliffs": "cliffs",
    "generate": "model --ops generate",
    "portable": f"scan {SCAN_CASES} --path portable",
    "mamba2": "family ssd",
    "serving": "serving",
    "checkpointing": "model --ops train",
    "float32": "scan --cases train --path portable --dtype float32",
    "torch": "scan --cases train --path torch --dtype float32",
    "modules": "modules",
    "trainer": "trainer",
    "family": "family --peers",
    "mamba1": "mamba1",
    "compiled": "training --cases 440m-8 1.5b-4 --ranks 1 --ways graph fp8",
}


def succeeds(command: str) -> bool:
    name, *flags = command.split()
    argv = [str(Path(__file__).with_name(f"{name}.py")), *flags, "--record"]
    if "portable" in flags and importlib.util.find_spec("mamba_ssm"):  # Triton would reuse its kernels with wgmma
        return subprocess.run([sys.executable, *argv], check=False).returncode == 0
    try:
        with mock.patch.object(sys, "argv", argv):
            importlib.import_module(name).main()
    except Exception:
        traceback.print_exc()
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", help=f"by default all, in this order: {', '.join(RUNS)}")
    parser.add_argument("--seconds", type=float, default=math.inf, help="begin no run after this long")
    args = parser.parse_args()
    if unknown := set(args.runs) - set(RUNS):
        parser.error(f"no such run: {', '.join(sorted(unknown))}")

    start, missing = time.monotonic(), []
    for name in args.runs or RUNS:
        elapsed = time.monotonic() - start
        if elapsed < args.seconds:
            print(f"== {name}, after {elapsed:.0f} s: {RUNS[name]}", flush=True)
        if elapsed >= args.seconds or not succeeds(RUNS[name]):
            missing.append(name)
        gc.collect()
        torch.cuda.empty_cache()
    if missing:
        sys.exit(f"Not recorded, or only in part: {' '.join(missing)}")


if __name__ == "__main__":
    main()
