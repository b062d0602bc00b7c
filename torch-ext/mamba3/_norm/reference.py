"""The norms one group at a time in float64. They share no arithmetic with the paths tested against them."""

from typing import Any, Optional

import torch
from torch import Tensor

from .inputs import check_arguments


def rms_norm_reference(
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
    """Compute what `rms_norm` computes, and return it in float64. Differentiable by autograd."""
    return _normalize(x, weight, bias, residual, z, eps, group_size, norm_before_gate, prenorm, False)


def layer_norm_reference(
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
    """Compute what `layer_norm` computes, and return it in float64. Differentiable by autograd."""
    return _normalize(x, weight, bias, residual, z, eps, group_size, norm_before_gate, prenorm, True)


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
    centered: bool,
) -> Any:
    check_arguments(x, weight, bias, residual, z, eps, group_size, prenorm)
    total = x.double() + (0 if residual is None else residual.double())
    gate = 1 if z is None else z.double() * torch.sigmoid(z.double())
    groups = (total if norm_before_gate else total * gate).split(group_size or x.shape[-1], -1)
    groups = [g - g.sum(-1, keepdim=True) / g.shape[-1] for g in groups] if centered else groups
    y = torch.cat([g / torch.sqrt((g * g).sum(-1, keepdim=True) / g.shape[-1] + eps) for g in groups], -1)
    y = y * (1 if weight is None else weight.double()) + (0 if bias is None else bias.double())
    y = y * gate if norm_before_gate else y
    return (y, total) if prenorm else y
