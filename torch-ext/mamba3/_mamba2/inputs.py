"""The checks on Mamba-2's arguments, under Mamba-2's names."""

from collections.abc import Sequence
from typing import Optional

import torch
from torch import Tensor

from .._core.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    MAX_D_STATE,
    MAX_HEADDIM,
    check_dtype,
    check_is_tensor,
    check_range,
    check_tensor,
    count_packed,
    parameter_dtypes,
)


def check_arguments(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Optional[Tensor],
    z: Optional[Tensor],
    dt_bias: Optional[Tensor],
    initial_states: Optional[Tensor],
    seq_idx: Optional[Tensor],
    cu_seqlens: Optional[Tensor],
    dt_limit: Sequence[float],
    return_varlen_states: bool,
    state_dtype: Optional[torch.dtype],
) -> None:
    check_is_tensor("x", x)
    device = x.device
    check_tensor("x", x, FLOAT_DTYPES, device)
    if x.dim() != 4 or x.shape[2] < 1:
        raise ValueError(f"x: expected shape (B, S, H, P) with at least one head, got {tuple(x.shape)}")
    batch, seqlen, nheads, headdim = x.shape
    check_range("x", "a head size P", headdim, 1, MAX_HEADDIM)
    main, side = (x.dtype,), parameter_dtypes(x.dtype)

    check_tensor("B", B, main, device)
    if B.dim() != 4 or B.shape[:2] != x.shape[:2]:
        raise ValueError(f"B: expected shape (B, S, G, N) = ({batch}, {seqlen}, G, N), got {tuple(B.shape)}")
    ngroups, d_state = B.shape[2:]
    check_range("B", "a state size N", d_state, 1, MAX_D_STATE)
    if ngroups < 1 or nheads % ngroups != 0:
        raise ValueError(f"B: expected a number of groups G that divides the {nheads} heads of x, got {ngroups}")
    check_tensor("C", C, main, device, ("B, S, G, N", tuple(B.shape)))

    per_head = ("H,", (nheads,))
    check_tensor("dt", dt, side, device, ("B, S, H", (batch, seqlen, nheads)))
    check_tensor("A", A, side, device, per_head)
    if D is not None:
        check_tensor("D", D, side, device, per_head, ("H, P", (nheads, headdim)))
    if z is not None:
        check_tensor("z", z, main, device, ("B, S, H, P", tuple(x.shape)))
    if dt_bias is not None:
        check_tensor("dt_bias", dt_bias, side, device, per_head)
    if not isinstance(dt_limit, (tuple, list)) or len(dt_limit) != 2 or not dt_limit[0] <= dt_limit[1]:
        raise ValueError(f"dt_limit: expected (low, high) with low <= high, got {dt_limit!r}")

    if seq_idx is not None:
        check_tensor("seq_idx", seq_idx, INDEX_DTYPES, device, ("B, S", (batch, seqlen)))
    state_layouts = [("B, H, P, N", (batch, nheads, headdim, d_state))]
    if cu_seqlens is not None:
        state_layouts.append(("n, H, P, N", (count_packed(cu_seqlens, batch, device), nheads, headdim, d_state)))
    elif return_varlen_states:
        raise ValueError("return_varlen_states: expected cu_seqlens as well, got None")
    if state_dtype is not None:
        check_dtype("state_dtype", state_dtype, side)
    if initial_states is not None:
        check_tensor("initial_states", initial_states, side, device, *state_layouts)
