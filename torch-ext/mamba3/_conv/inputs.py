"""The checks on the convolution's arguments."""

from typing import Optional

from torch import Tensor

from .._core.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_dtype,
    check_is_tensor,
    check_range,
    check_tensor,
    check_written,
    count_packed,
    parameter_dtypes,
)

MAX_WIDTH = 8
MAX_TOKENS = 2**30  # the kernels count them in 32 bits


def check_filter(x: Tensor, weight: Tensor, bias: Optional[Tensor], activation: Optional[str], dilation: int) -> int:
    """Returns how many tokens back the filter reaches."""
    check_is_tensor("x", x)
    check_dtype("x", x.dtype, FLOAT_DTYPES)
    if x.dim() != 3:
        raise ValueError(f"x: expected shape (B, C, L), got {tuple(x.shape)}")
    check_range("x", "a length L", x.shape[2], 0, MAX_TOKENS)
    side = parameter_dtypes(x.dtype)
    check_tensor("weight", weight, side, x.device)
    if weight.dim() != 2 or weight.shape[0] != x.shape[1]:
        raise ValueError(f"weight: expected shape (C, W) with C = {x.shape[1]} as in x, got {tuple(weight.shape)}")
    check_range("weight", "a width W", weight.shape[1], 2, MAX_WIDTH)
    if bias is not None:
        check_tensor("bias", bias, side, x.device, ("C,", (x.shape[1],)))
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation: expected None, 'silu' or 'swish', got {activation!r}")
    if not isinstance(dilation, int) or dilation < 1:
        raise ValueError(f"dilation: expected a positive integer, got {dilation!r}")
    reach = (weight.shape[1] - 1) * dilation
    check_range("dilation", "a reach (W - 1) dilation", reach, 1, MAX_TOKENS)
    return reach


def check_sequences(
    x: Tensor,
    reach: int,
    seq_idx: Optional[Tensor],
    cu_seqlens: Optional[Tensor],
    initial_states: Optional[Tensor],
    return_final_states: bool,
    final_states_out: Optional[Tensor],
) -> None:
    batch, channels, seqlen = x.shape
    if seq_idx is not None:
        check_tensor("seq_idx", seq_idx, INDEX_DTYPES, x.device, ("B, L", (batch, seqlen)))
    rows, count = ("B", batch) if cu_seqlens is None else ("n", count_packed(cu_seqlens, batch, x.device))
    for name, states in (("initial_states", initial_states), ("final_states_out", final_states_out)):
        if states is not None:
            check_tensor(name, states, (x.dtype,), x.device, (f"{rows}, C, (W - 1) dilation", (count, channels, reach)))
    if final_states_out is not None and not return_final_states:
        raise ValueError("final_states_out: expected return_final_states=True as well")
    if final_states_out is not None:
        check_written("final_states_out", final_states_out)
