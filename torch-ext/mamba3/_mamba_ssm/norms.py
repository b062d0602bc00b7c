"""The norms of `mamba_ssm`, with its signatures and returns. Unlike ours, they take any mix of dtypes."""

from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import FLOAT_DTYPES, arithmetic_dtype, check_is_tensor, check_tensor
from .._norm import layer_norm, rms_norm
from .._norm.modules import layernorm_fn


def layer_norm_fn(
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    residual: Optional[Tensor] = None,
    x1: Optional[Tensor] = None,
    weight1: Optional[Tensor] = None,
    bias1: Optional[Tensor] = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Optional[Tensor] = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """Normalise the sum dropout(x * rowscale) + dropout(x1) + residual over its last axis.

    Args:
        weight1, bias1: those of a second norm of the same sum.
        rowscale: a factor for each row of x.
        residual_in_fp32: without `residual`, whose dtype it otherwise has, the sum is returned in float32.

    Returns:
        y in the dtype of x; then the second norm if there is `weight1`; the sum with `prenorm`; and with
        `return_dropout_mask` what was kept of x and of x1, or None for each that had no dropout.
    """
    check_is_tensor("x", x)
    if weight1 is None and bias1 is not None:
        raise ValueError("bias1: expected weight1 as well, got None")
    real = arithmetic_dtype(x.dtype)
    sum_dtype = real if residual_in_fp32 else x.dtype
    if residual is not None:
        check_is_tensor("residual", residual)
        sum_dtype = residual.dtype
    terms, masks = x, [None, None]
    if x1 is not None or rowscale is not None or dropout_p != 0:
        terms, masks = add_branches(x, x1, rowscale, dropout_p)
    if residual is not None and residual.dtype not in (terms.dtype, torch.float32):
        residual = residual.to(real)

    norm = rms_norm if is_rms_norm else layer_norm
    options: dict[str, Any] = {"residual": residual, "eps": eps, "residual_in_fp32": sum_dtype != terms.dtype}
    result = norm(terms, weight, bias, prenorm=prenorm, **options)
    results = [(result[0] if prenorm else result).to(x.dtype)]
    if weight1 is not None:
        results.append(norm(terms, weight1, bias1, **options).to(x.dtype))
    if prenorm:
        results.append(result[1].to(sum_dtype))
    if return_dropout_mask:
        results += masks
    return results[0] if len(results) == 1 else tuple(results)


def rms_norm_fn(
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    residual: Optional[Tensor] = None,
    x1: Optional[Tensor] = None,
    weight1: Optional[Tensor] = None,
    bias1: Optional[Tensor] = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Optional[Tensor] = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """`layer_norm_fn` with `is_rms_norm`."""
    tensors = x, weight, bias, residual, x1, weight1, bias1
    return layer_norm_fn(*tensors, eps, dropout_p, rowscale, prenorm, residual_in_fp32, True, return_dropout_mask)


def add_branches(
    x: Tensor,
    x1: Optional[Tensor],
    rowscale: Optional[Tensor],
    dropout_p: float,
    masks: tuple[Optional[Tensor], Optional[Tensor]] = (None, None),
) -> tuple[Tensor, list[Any]]:
    """dropout(x * rowscale) + dropout(x1), unrounded, and the two masks, which are drawn unless they are given."""
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p: expected a probability that is at least 0 and below 1, got {dropout_p!r}")
    branches = [x.to(arithmetic_dtype(x.dtype))]
    if rowscale is not None:
        rows = x.shape[:-1]
        check_tensor("rowscale", rowscale, FLOAT_DTYPES, x.device, ("...", tuple(rows)), ("rows,", (rows.numel(),)))
        branches[0] = branches[0] * rowscale.reshape(*rows, 1).to(branches[0].dtype)
    if x1 is not None:
        check_tensor("x1", x1, FLOAT_DTYPES, x.device, ("..., C", tuple(x.shape)))
        branches.append(x1.to(branches[0].dtype))
    kept: list[Any] = [None, None]
    for index, (branch, mask) in enumerate(zip(branches, masks) if dropout_p > 0 else ()):
        if mask is None:
            branches[index], kept[index] = torch.native_dropout(branch, dropout_p, True)
        else:
            branches[index], kept[index] = torch.where(mask, branch / (1 - dropout_p), 0), mask
    return sum(branches[1:], branches[0]), kept


def layer_norm_linear_fn(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Optional[Tensor],
    linear_weight: Tensor,
    linear_bias: Optional[Tensor],
    residual: Optional[Tensor] = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    """`layer_norm_fn`, then a linear layer in the dtype of x or of autocast."""
    options: dict[str, Any] = {"prenorm": prenorm, "residual_in_fp32": residual_in_fp32, "is_rms_norm": is_rms_norm}
    result = layer_norm_fn(x, norm_weight, norm_bias, residual, eps=eps, **options)
    bias = None if linear_bias is None else linear_bias.to(x.dtype)
    y = F.linear(result[0] if prenorm else result, linear_weight.to(x.dtype), bias)
    return (y, result[1]) if prenorm else y


def rmsnorm_fn(
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    z: Optional[Tensor] = None,
    eps: float = 1e-6,
    group_size: Optional[int] = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """`layernorm_fn` with `is_rms_norm`."""
    return layernorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate, True)
