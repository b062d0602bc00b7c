"""The norm's kernels: how tensors reach them, and what PyTorch needs to know about their operators."""

from collections.abc import Sequence
from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.chain import Chain
from .._core.device import kernel_parameters
from .._core.operators import differentiable, gradient
from .._ops import add_op_namespace_prefix, ops

MAX_GROUP_SIZE = 8192
_PACK = 4


def run(
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    z: Optional[Tensor],
    residual: Optional[Tensor],
    stream_dtype: Optional[torch.dtype],
    size: int,
    eps: float,
    norm_before_gate: bool,
    centered: bool,
) -> tuple[Tensor, Tensor]:
    """y and the residual stream, which is x itself if it has no dtype."""
    groups, padding = x.shape[-1] // size, -size % _PACK

    def grouped(tensor: Optional[Tensor]) -> Optional[Tensor]:
        if tensor is None:
            return None
        tensor = tensor.reshape(-1, groups, size)
        return F.pad(tensor, (0, padding)) if padding else tensor

    weight, bias = kernel_parameters(x.dtype, x.new_ones(x.shape[-1]) if weight is None else weight, bias)
    tensors = (x, weight, bias, z, None if residual is None else residual.to(stream_dtype))
    settings = stream_dtype, size, eps, norm_before_gate, centered
    if groups == 1 and not padding and z is None and x.is_contiguous():  # a block's norm: views would cost it double
        y, *stream = _norm(*tensors, *settings)
    else:
        results = _norm(*[grouped(tensor) for tensor in tensors], *settings)
        y, *stream = [(result[..., :size].contiguous() if padding else result).view(x.shape) for result in results]
    return y, stream[0] if stream else x


def fits_chain(x: Tensor, residual: Any, weight: Any, eps: Any, stream_dtype: torch.dtype) -> bool:
    """Whether `add_norm` takes these as they are. What it does not is left to `rms_norm`, with its checks."""
    size, device = x.shape[-1], x.device
    if residual is None:
        has_stream = stream_dtype != x.dtype
    else:
        has_stream = type(residual) is Tensor and (residual.dtype, residual.shape, residual.device) == (
            stream_dtype,
            x.shape,
            device,
        )
    if not has_stream or type(weight) not in (Tensor, torch.nn.Parameter) or not (isinstance(eps, float) and eps >= 0):
        return False
    is_weight = weight.shape == (size,) and weight.dtype in (x.dtype, torch.float32) and weight.device == device
    return is_weight and size % _PACK == 0 and size <= MAX_GROUP_SIZE


def add_norm(chain: Chain, weight: Tensor, eps: float, stream_dtype: torch.dtype) -> None:
    """The RMS norm of the chain's x and stream added."""
    arguments = chain.x, weight, None, None, chain.stream, stream_dtype, weight.shape[0], eps, True, False
    chain.operate(ops.rms_norm.default, arguments, arguments[1:4], is_norm=True)


@torch.library.register_fake(add_op_namespace_prefix("rms_norm"))
def _forward_fake(x: Tensor, *rest: Any) -> list[Tensor]:
    _, _, _, _, stream_dtype, *_ = rest
    return [x.new_empty(x.shape, dtype=dtype) for dtype in (x.dtype, stream_dtype) if dtype is not None]


@torch.library.register_fake(add_op_namespace_prefix("rms_norm_backward"))
def _backward_fake(dy: Tensor, dsum: Optional[Tensor], total: Tensor, *rest: Any) -> list[Tensor]:
    weight, bias, z, wants_dresidual, *_ = rest
    shapes_like = (dy, weight, bias, z, total if wants_dresidual else None)
    return [tensor.new_empty(tensor.shape) for tensor in shapes_like if tensor is not None]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weight, bias, z, _, _, *ctx.settings = inputs
    ctx.dtype = x.dtype
    ctx.save_for_backward(x if len(output) == 1 else output[1], weight, bias, z)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, doutputs: Sequence[Optional[Tensor]], needed: Sequence[bool]) -> tuple[Any, ...]:
    total, *rest = ctx.saved_tensors
    dy, dsum = (*doutputs, None)[:2]
    dy = torch.zeros_like(total, dtype=ctx.dtype) if dy is None else dy
    needs_dresidual = needed[4]
    wants_copy = needs_dresidual and total.dtype != ctx.dtype
    gradients = iter(_norm_backward(dy, dsum, total, *rest, wants_copy, *ctx.settings))
    dx, *drest = [None if tensor is None else next(gradients) for tensor in (total, *rest)]
    return dx, *drest, next(gradients, dx) if needs_dresidual else None


_norm = differentiable("the norm's kernel", ops.rms_norm.default, _save_inputs, _differentiate)
_norm_backward = gradient("the norm's kernel", ops.rms_norm_backward.default)
