"""The norms' `*_ref` functions. Without `upcast` they round as x does, which tests use as a baseline of error."""

from typing import Any, Callable, Optional

import torch.nn.functional as F
from torch import Tensor

from .._core.checks import arithmetic_dtype
from .norms import add_branches


def _normalised(
    x: Tensor, weight: Optional[Tensor], bias: Optional[Tensor], eps: float, group_size: Optional[int], centered: bool
) -> Tensor:
    groups = x.unflatten(-1, (-1, group_size or x.shape[-1]))
    groups = groups - groups.mean(-1, keepdim=True) if centered else groups
    y = (groups * (groups.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2).to(arithmetic_dtype(x.dtype))
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


def gated_rms_norm_ref(
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    z: Optional[Tensor] = None,
    eps: float = 1e-6,
    group_size: Optional[int] = None,
    norm_before_gate: bool = True,
    upcast: bool = True,
) -> Tensor:
    """`rmsnorm_fn` in plain PyTorch."""
    working = arithmetic_dtype(x.dtype) if upcast else x.dtype
    gate = 1 if z is None else F.silu(z.to(working))
    before, after = (1, gate) if norm_before_gate else (gate, 1)
    return (_normalised(x.to(working) * before, weight, bias, eps, group_size, False) * after).to(x.dtype)


def _residual_reference(name: str, centered: bool) -> Callable[..., Any]:
    def reference(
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
        dropout_mask: Optional[Tensor] = None,
        dropout_mask1: Optional[Tensor] = None,
        upcast: bool = False,
    ) -> Any:
        """`layer_norm_fn` or `rms_norm_fn` in plain PyTorch, with the dropout masks that it returned."""
        total, _ = add_branches(x, x1, rowscale, dropout_p, (dropout_mask, dropout_mask1))
        total = (total if residual is None else total + residual).to(total.dtype if upcast else x.dtype)
        parameters = [(weight, bias)] if weight1 is None else [(weight, bias), (weight1, bias1)]
        results = [_normalised(total, *pair, eps, None, centered).to(x.dtype) for pair in parameters]
        results += [total] if prenorm else []
        return results[0] if len(results) == 1 else tuple(results)

    reference.__name__ = reference.__qualname__ = name
    return reference


layer_norm_ref = _residual_reference("layer_norm_ref", centered=True)
rms_norm_ref = _residual_reference("rms_norm_ref", centered=False)
