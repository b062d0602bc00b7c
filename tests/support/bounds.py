"""The one table of bounds on relative L2 errors. `pytest --largest-errors=FILE` shows how near a run comes to them."""

import contextlib
from typing import NamedTuple, Optional

import torch
from reporting import note_error
from torch import bfloat16, float16, float32, float64


class Tolerance(NamedTuple):
    output: Optional[float]
    gradient: float
    angle_gradient: Optional[float] = None


BOUNDS = {
    # Any op against its float64 reference, as docs/api.md promises.
    "op": {
        bfloat16: Tolerance(5e-3, 1e-2, 2e-2),
        # As many mantissa bits as TF32. An eighth of the row above would leave nothing for what the kernels round
        # alike in both 16-bit dtypes: the gate's approximate tanh, and cos and sin.
        float16: Tolerance(2e-3, 4e-3, 8e-3),
        "tf32": Tolerance(2e-3, 4e-3, 8e-3),
        float32: Tolerance(2e-5, 1e-4, 1e-4),
        float64: Tolerance(1e-10, 1e-10, 1e-10),
    },
    # Gradients that cancel under the norm with 16-bit operands. Between the row above and this one lies a known limit.
    "cancelling": {
        bfloat16: Tolerance(None, 5e-2),
        float16: Tolerance(None, 1e-2),
    },
    # The input's gradient counts as an output. Two 16-bit projections round as much as the scan.
    "layer": {
        bfloat16: Tolerance(1.2e-2, 4e-2),
        float16: Tolerance(5e-3, 1.6e-2),
        float32: Tolerance(2e-5, 2e-4),
        float64: Tolerance(1e-10, 1e-6),  # most of the parameters are float32 in every layer
    },
    "model": {
        bfloat16: Tolerance(2e-2, 4e-2),
        float32: Tolerance(1e-4, 1e-4),
    },
}
TOLERANCES = BOUNDS["op"]


def is_within(found, subject, precision, kind, device):
    """Whether an error meets `BOUNDS[subject][precision]` in the column `kind`."""
    bound = getattr(BOUNDS[subject][precision], kind)
    note_error(f"{torch.device(device).type} {subject} {str(precision).removeprefix('torch.')} {kind}", found, bound)
    return found <= bound


def precision_of(result, dtype):
    """The row for a result of a call in `dtype`. One that is stored in bfloat16 cannot meet float16's."""
    return bfloat16 if (dtype, result.dtype) == (float16, bfloat16) else dtype


@contextlib.contextmanager
def tf32_switch():
    """Turn on torch's TF32 switch. Meanwhile `assert_close` holds float32 to that row of the table."""
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
