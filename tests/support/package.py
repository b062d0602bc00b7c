"""The package under test, loaded as a user of the Hub loads it."""

import os
from pathlib import Path

from kernels import get_kernel

TESTS = Path(__file__).resolve().parents[1]
PROJECT = TESTS.parent

os.environ.setdefault("LOCAL_KERNELS", f"org/mamba3={PROJECT}")
m3 = get_kernel("org/mamba3", version=1)
# Given the project's folder, the loader would choose by torch's build, which can be for CUDA where there is no GPU.
VARIANT = Path(m3.__file__).parent
