"""Mixing the residual streams of hyper-connections."""

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from ._core.checks import (
    FLOAT_DTYPES,
    arithmetic_dtype,
    check_dtype,
    check_is_tensor,
    check_range,
    check_tensor,
    parameter_dtypes,
)
from ._core.device import kernels_serve
from ._core.operators import differentiable, gradient
from ._ops import add_op_namespace_prefix, ops

MAX_STREAMS = 8


def mix_streams(h: Tensor, x: Tensor, out_dtype: Optional[torch.dtype] = None) -> Tensor:
    """Return y[i] = sum over j of h[i, j] x[j] for each token, computed in float32. Differentiable in h and x.

    Args:
        h: (B, S, n, n), with n from 2 to 8.
        x: (B, S, n, C).
        out_dtype: that of y, which is (B, S, n, C). By default float32, or float64 if x is.
    """
    _check_arguments(h, x)
    real = arithmetic_dtype(x.dtype)
    out_dtype = real if out_dtype is None else out_dtype
    check_dtype("out_dtype", out_dtype, parameter_dtypes(x.dtype))
    h = h.to(real)
    if kernels_serve(x):
        # No kernel goes from one 16-bit type to the other.
        return _mix(h, x, out_dtype if x.dtype in (real, out_dtype) else real).to(out_dtype)
    # Not a matrix product, which autocast and TF32 would round.
    columns, streams = h.unsqueeze(4).unbind(3), x.to(real).unsqueeze(2).unbind(3)
    y = columns[0] * streams[0]
    for column, stream in zip(columns[1:], streams[1:]):
        y = torch.addcmul(y, column, stream)
    return y.to(out_dtype)


def mix_streams_reference(h: Tensor, x: Tensor, out_dtype: Optional[torch.dtype] = None) -> Tensor:
    """Compute what `mix_streams` computes, and return it in float64 whatever `out_dtype` is."""
    _check_arguments(h, x)
    return h.double() @ x.double()


def _check_arguments(h: Tensor, x: Tensor) -> None:
    check_is_tensor("x", x)
    check_dtype("x", x.dtype, FLOAT_DTYPES)
    if x.dim() != 4:
        raise ValueError(f"x: expected shape (B, S, n, C), got {tuple(x.shape)}")
    check_range("x", "a number of streams n", x.shape[2], 2, MAX_STREAMS)
    check_tensor("h", h, parameter_dtypes(x.dtype), x.device, ("B, S, n, n", (*x.shape[:3], x.shape[2])))


@torch.library.register_fake(add_op_namespace_prefix("mix_streams"))
def _forward_fake(h: Tensor, x: Tensor, out_dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=out_dtype)


@torch.library.register_fake(add_op_namespace_prefix("mix_streams_backward"))
def _backward_fake(dy: Tensor, h: Tensor, x: Tensor, *wanted: bool) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, is_wanted in zip((h, x), wanted) if is_wanted]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])


def _differentiate(ctx: Any, doutputs: Sequence[Tensor], needed: Sequence[bool]) -> list[Optional[Tensor]]:
    gradients = iter(_mix_backward(*doutputs, *ctx.saved_tensors, *needed))
    return [next(gradients) if is_needed else None for is_needed in needed]


_mix = differentiable("mix_streams", ops.mix_streams.default, _save_inputs, _differentiate)
_mix_backward = gradient("mix_streams", ops.mix_streams_backward.default)
