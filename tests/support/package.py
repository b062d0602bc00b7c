"""The package under test, loaded as a user of the Hub loads it."""

import os
from pathlib import Path

import torch
from kernels import get_kernel

TESTS = Path(__file__).resolve().parents[1]
PROJECT = TESTS.parent

os.environ.setdefault("LOCAL_KERNELS", f"org/mamba3={PROJECT}")
m3 = get_kernel("org/mamba3", version=1)
# Given the project's folder, the loader would choose by torch's build, which can be for CUDA where there is no GPU.
VARIANT = Path(m3.__file__).parent


def _choose_paths_for(given):
    """The launches read MAMBA3_PLAN_FOR themselves. When it is set for a whole run, the choice of path follows too."""
    devices = m3._core.device
    card_of, imposed = devices.card_of, devices.Card(*map(int, given.replace(".", ",").split(",")))
    devices.card_of = lambda device: imposed if (card := card_of(device)).major else card


if "MAMBA3_PLAN_FOR" in os.environ:
    _choose_paths_for(os.environ["MAMBA3_PLAN_FOR"])


def is_hopper():
    return torch.cuda.is_available() and m3._core.device.card_of("cuda")[:2] == (9, 0)
