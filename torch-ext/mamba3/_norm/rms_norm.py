"""`rms_norm` and `layer_norm`, and their path in PyTorch."""

from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import arithmetic_dtype
from .._core.device import kernels_serve
from . import kernel_path
from .inputs import check_arguments


def rms_norm(
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor] = None,
    *,
    residual: Optional[Tensor] = None,
    z: Optional[Tensor] = None,
    eps: float = 1e-6,
    group_size: Optional[int] = None,
    norm_before_gate: bool = True,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
) -> Any:
    """Return x / sqrt(mean(x x) + eps) * weight + bias over the last axis, computed in float32. Differentiable.

    Args:
        x: (..., C).
        weight, bias: (C,).
        residual: like x, or float32. Added to x first.
        z: like x. The result is multiplied by silu(z), or x is if `norm_before_gate` is false.
        group_size: take the mean over each run of this many channels.
        prenorm: also return x + residual, in float32 if `residual` is or if `residual_in_fp32` says so.

    Returns:
        y, or (y, x + residual). y has the shape and the dtype of x.
    """
    return _normalize(x, weight, bias, residual, z, eps, group_size, norm_before_gate, prenorm, residual_in_fp32, False)


def layer_norm(
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor] = None,
    *,
    residual: Optional[Tensor] = None,
    z: Optional[Tensor] = None,
    eps: float = 1e-6,
    group_size: Optional[int] = None,
    norm_before_gate: bool = True,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
) -> Any:
    """`rms_norm` with the mean of each group subtracted first: (x - mean) / sqrt(variance + eps) * weight + bias."""
    return _normalize(x, weight, bias, residual, z, eps, group_size, norm_before_gate, prenorm, residual_in_fp32, True)


def _normalize(
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    residual: Optional[Tensor],
    z: Optional[Tensor],
    eps: float,
    group_size: Optional[int],
    norm_before_gate: bool,
    prenorm: bool,
    residual_in_fp32: bool,
    centered: bool,
) -> Any:
    check_arguments(x, weight, bias, residual, z, eps, group_size, prenorm)
    size = x.shape[-1] if group_size is None else group_size
    real = arithmetic_dtype(x.dtype)
    is_wide = residual_in_fp32 or (residual is not None and residual.dtype != x.dtype)
    stream_dtype = real if is_wide else x.dtype

    if kernels_serve(x) and size <= kernel_path.MAX_GROUP_SIZE:
        has_stream = residual is not None or (prenorm and stream_dtype != x.dtype)
        y, total = kernel_path.run(
            x,
            weight,
            bias,
            z,
            residual,
            stream_dtype if has_stream else None,
            size,
            float(eps),
            bool(norm_before_gate),
            centered,
        )
        return (y, total) if prenorm else y

    total = x.to(real) if residual is None else x.to(real) + residual
    gate = None if z is None else F.silu(z.to(real))
    groups = (total if gate is None or norm_before_gate else total * gate).unflatten(-1, (x.shape[-1] // size, size))
    groups = groups - groups.mean(-1, keepdim=True) if centered else groups
    y = (groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + eps)).flatten(-2)
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    y = (y * gate if gate is not None and norm_before_gate else y).to(x.dtype)
    return (y, total.to(stream_dtype)) if prenorm else y
