"""A linear layer on the few tokens of a decode step, where the time is that of reading its weight."""

from typing import Any

import torch
from torch import Tensor, nn

from .._ops import add_op_namespace_prefix, ops
from .checks import is_plain_linear
from .device import autocast_dtype, kernels_serve
from .internals import sees_plain_calls
from .operators import unrecorded

MAX_TOKENS = 8
_PACK = 8
_DTYPES = (torch.bfloat16, torch.float16)

matvec = unrecorded(ops.matvec.default)


def matvec_serves(linear: nn.Module, x: Tensor) -> bool:
    """Whether `matvec(x, linear.weight, is_gated)` may stand in for calling the module."""
    if torch.is_grad_enabled() or not sees_plain_calls(x) or x.dtype not in _DTYPES or x.dim() == 0:
        return False
    depth = x.shape[-1]
    if not (0 < x.numel() <= MAX_TOKENS * depth and depth % _PACK == 0 and is_plain_linear(linear)):
        return False
    weight: Any = linear.weight
    fits = weight.dtype == x.dtype and weight.device == x.device and weight.shape[1:] == (depth,) and len(weight) > 0
    return fits and weight.is_contiguous() and kernels_serve(x) and autocast_dtype(x.device) in (None, x.dtype)


def call_linear(linear: nn.Module, x: Tensor) -> Tensor:
    """`linear(x)`."""
    return matvec(x, linear.weight, False) if matvec_serves(linear, x) else linear(x)


@torch.library.register_fake(add_op_namespace_prefix("matvec"))
def _fake(x: Tensor, weight: Tensor, is_gated: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0] // (2 if is_gated else 1)))
