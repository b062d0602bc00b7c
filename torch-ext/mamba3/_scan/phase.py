"""The rotary phase. It is summed in float64, because its error would otherwise grow with the length."""

import math

import torch
from torch import Tensor

from .._core.checks import FLOAT_DTYPES, arithmetic_dtype, check_dtype, check_is_tensor, check_tensor

FULL_TURN = 2 * math.pi


def phase_advance(angles: Tensor, dt: Tensor, squash_angles: bool) -> Tensor:
    """How far each token turns, in float64. `dt` has the axes of `angles` but for the last."""
    rate = angles.double()
    if squash_angles:
        rate = math.pi * rate.tanh()
    return rate * dt.double().unsqueeze(-1)


def wrap_phase(phase: Tensor, dtype: torch.dtype) -> Tensor:
    wrapped = phase.remainder(FULL_TURN).to(dtype)
    # Rounding can land on a full turn. Subtracting a constant leaves the gradient as it is.
    return torch.where(wrapped >= FULL_TURN, wrapped - wrapped.detach(), wrapped)


def cumulative_angles(angles: Tensor, dt: Tensor, *, squash_angles: bool = True) -> Tensor:
    """Return the phase at every token, (B, S, H, A), wrapped to [0, 2 pi).

    `angles` is (B, S, A) or (B, S, H, A) and `dt` is (B, H, S). The result is float32, or float64 if an input is.
    """
    check_is_tensor("dt", dt)
    check_dtype("dt", dt.dtype, FLOAT_DTYPES)
    if dt.dim() != 3:
        raise ValueError(f"dt: expected shape (B, H, S), got {tuple(dt.shape)}")
    batch, nheads, seqlen = dt.shape
    check_is_tensor("angles", angles)
    num_angles = angles.shape[-1] if angles.dim() > 0 else 0
    shared, per_head = ("B, S, A", (batch, seqlen, num_angles)), ("B, S, H, A", (batch, seqlen, nheads, num_angles))
    check_tensor("angles", angles, FLOAT_DTYPES, dt.device, shared, per_head)

    dtype = torch.promote_types(arithmetic_dtype(angles.dtype), arithmetic_dtype(dt.dtype))
    advance = phase_advance(angles.unsqueeze(2) if angles.dim() == 3 else angles, dt.transpose(1, 2), squash_angles)
    return wrap_phase(advance.cumsum(1), dtype)
