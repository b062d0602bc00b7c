"""The two operators of `mamba_ssm`, with its signatures and returns."""

from collections.abc import Sequence
from typing import Optional, Union

import torch
from torch import Tensor

from .._core.checks import check_is_tensor
from .api import forward


def mamba3_siso_combined(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    Angles: Tensor,
    D: Optional[Tensor] = None,
    Z: Optional[Tensor] = None,
    Input_States: Optional[Sequence[Tensor]] = None,
    chunk_size: int = 64,
    return_final_states: bool = False,
    cu_seqlens: Optional[Tensor] = None,
) -> Union[Tensor, tuple[Tensor, ...]]:
    """`forward` for SISO. Returns y, or (y, angle, ssm, k, v) with k of shape (n, H, N).

    The official operator casts its inputs to bfloat16. This one computes in the dtype that it is given.
    """
    _check_axes(Q, "B, S, G, N")
    is_absent = isinstance(Input_States, (tuple, list)) and all(part is None for part in Input_States)
    result = forward(
        Q,
        K,
        V,
        ADT,
        DT,
        Trap,
        q_bias=Q_bias,
        k_bias=K_bias,
        angles=Angles,
        D=D,
        z=Z,
        initial_state=None if is_absent else Input_States,
        return_state=return_final_states,
        cu_seqlens=cu_seqlens,
        chunk_size=chunk_size,
    )
    if isinstance(result, Tensor):
        return result
    y, state = result
    return y, state.angle, state.ssm, state.k.squeeze(1), state.v


def mamba3_mimo(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    MIMO_V: Tensor,
    MIMO_Z: Optional[Tensor],
    MIMO_Out: Optional[Tensor],
    Angles: Tensor,
    D: Optional[Tensor],
    Z: Optional[Tensor],
    chunk_size: int,
    rotary_dim_divisor: int,
    dtype: torch.dtype,
    return_state: bool = False,
    cu_seqlens: Optional[Tensor] = None,
    fuse_pregate_headwise_rms_norm: bool = False,
    outproj_norm_weight: Optional[Tensor] = None,
    outproj_norm_eps: float = 1e-5,
) -> Union[Tensor, tuple[Tensor, ...]]:
    """`forward` for MIMO. Returns y, or (y, angle, ssm, k, v). Without `MIMO_Out`, y is (B, S, R, H, P)."""
    _check_axes(Q, "B, S, R, G, N")
    check_is_tensor("V", V)
    check_is_tensor("Angles", Angles)
    if dtype != Q.dtype:
        raise TypeError(f"dtype: expected {Q.dtype}, which Q has, got {dtype}")
    if rotary_dim_divisor < 1 or Angles.shape[-1:] != (Q.shape[-1] // rotary_dim_divisor,):
        raise ValueError(
            f"Angles: expected a last axis of N // rotary_dim_divisor = {Q.shape[-1]} // {rotary_dim_divisor}, "
            f"got shape {tuple(Angles.shape)}"
        )
    if not fuse_pregate_headwise_rms_norm:
        outproj_norm_weight = None
    elif outproj_norm_weight is None:
        outproj_norm_weight = V.new_ones(V.shape[-2:])
    result = forward(
        Q,
        K,
        V,
        ADT,
        DT,
        Trap,
        q_bias=Q_bias,
        k_bias=K_bias,
        angles=Angles,
        mimo_v=MIMO_V,
        mimo_z=MIMO_Z,
        mimo_o=MIMO_Out,
        D=D,
        z=Z,
        norm_weight=outproj_norm_weight,
        norm_eps=outproj_norm_eps,
        return_state=return_state,
        cu_seqlens=cu_seqlens,
        chunk_size=chunk_size,
    )
    return result if isinstance(result, Tensor) else (result[0], *result[1])


def _check_axes(Q: Tensor, axes: str) -> None:
    """`forward` tells SISO from MIMO by the axes of q, and they turn different pairs."""
    check_is_tensor("Q", Q)
    if Q.dim() != len(axes.split(",")):
        raise ValueError(f"Q: expected shape ({axes}), got {tuple(Q.shape)}")
