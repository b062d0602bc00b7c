"""The program that compute-sanitizer runs: `python -m sanitize.drivers DRIVER TOOL`."""

import sys

import torch

from .family_cases import CONVOLUTION, MAMBA2, MIXES, MLPS, NORMS, mamba1_cases
from .ring_cases import RING
from .scan_cases import LAYER, STEP, scan_cases

DRIVERS = {
    "hopper": list(scan_cases("hopper")),
    "portable": list(scan_cases("portable")),
    "mamba1": list(mamba1_cases()),
    "step": STEP,
    "ring": RING,
    "layer": LAYER,
    "mamba2": MAMBA2,
    "conv": CONVOLUTION,
    "norm": NORMS,
    "mix_streams": MIXES,
    "mlp": MLPS,
}


def drive(driver, tool):
    torch.manual_seed(0)
    for case in DRIVERS[driver]:
        if tool in case.tools:
            print(case, flush=True)
            case.run("cuda")
            torch.cuda.synchronize()  # so that a report follows its own case in the log


if __name__ == "__main__":
    drive(*sys.argv[1:])
