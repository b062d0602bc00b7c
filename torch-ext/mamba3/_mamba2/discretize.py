"""From Mamba-2's dt and A to the scan's step size and log decay."""

from collections.abc import Sequence
from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.device import kernels_serve
from .._core.operators import differentiable, gradient
from .._ops import add_op_namespace_prefix, ops


def discretize(
    dt: Tensor, A: Tensor, bias: Optional[Tensor], softplus: bool, limit: tuple[float, float], real: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Both results are (B, H, S) of the dtype `real`, whereas dt is (B, S, H)."""
    if real == torch.float32 and kernels_serve(dt):
        return _discretize(dt, A, bias, softplus, *limit)
    step = dt.to(real) if bias is None else dt.to(real) + bias
    step = (F.softplus(step, threshold=40) if softplus else step).clamp(*limit).transpose(1, 2)
    return step, step * A[:, None]


@torch.library.register_fake(add_op_namespace_prefix("discretize"))
def _forward_fake(dt: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    batch, seqlen, nheads = dt.shape
    step = dt.new_empty(batch, nheads, seqlen, dtype=torch.float32)
    return step, torch.empty_like(step)


@torch.library.register_fake(add_op_namespace_prefix("discretize_backward"))
def _backward_fake(
    dstep: Tensor, dadt: Tensor, dt: Tensor, A: Tensor, bias: Optional[Tensor], *settings: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (dt, A, bias) if x is not None]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


def _differentiate(ctx: Any, doutputs: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor]:
    return _discretize_backward(*doutputs, *ctx.saved_tensors, *ctx.settings)


_discretize = differentiable("mamba_chunk_scan_combined", ops.discretize.default, _save_inputs, _differentiate)
_discretize_backward = gradient("mamba_chunk_scan_combined", ops.discretize_backward.default)
