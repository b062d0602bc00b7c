"""The accuracy that results are held to."""

import contextlib
from typing import NamedTuple

import torch


class Tolerance(NamedTuple):
    output: float
    gradient: float
    angle_gradient: float


TOLERANCES = {
    torch.bfloat16: Tolerance(5e-3, 1e-2, 2e-2),
    torch.float16: Tolerance(5e-3, 1e-2, 2e-2),
    torch.float32: Tolerance(2e-5, 1e-4, 1e-4),
    torch.float64: Tolerance(1e-10, 1e-10, 1e-10),
}
TF32_TOLERANCE = Tolerance(2e-3, 4e-3, 8e-3)


@contextlib.contextmanager
def tf32_switch():
    """Turn on torch's TF32 switch. Meanwhile `assert_close` holds float32 to that row of the accuracy table."""
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
