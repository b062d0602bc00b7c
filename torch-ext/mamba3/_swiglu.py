"""The activation of a gated MLP, alone and between its two projections."""

from collections.abc import Sequence
from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._core.chain import Chain, linear_weight, product_dtype
from ._core.checks import FLOAT_DTYPES, check_dtype, check_is_tensor
from ._core.device import kernels_serve
from ._core.matvec import call_linear, matvec, matvec_serves
from ._core.operators import differentiable, gradient
from ._ops import add_op_namespace_prefix, ops


def swiglu(x: Tensor) -> Tensor:
    """Return value * silu(gate), where the two are the halves of the last axis of x, in that order. Differentiable.

    x is (..., 2 C) and the result (..., C), of the same dtype. On the kernels, only x is kept for the backward.
    """
    check_is_tensor("x", x)
    check_dtype("x", x.dtype, FLOAT_DTYPES)
    if x.dim() < 1 or not _has_halves(x.shape[-1]):
        raise ValueError(f"x: expected shape (..., 2 C) with at least one channel C, got {tuple(x.shape)}")
    if kernels_serve(x):
        return _swiglu(x)
    value, gate = x.chunk(2, -1)
    return value * F.silu(gate)


def gated_mlp(x: Tensor, fc1: Any, fc2: nn.Module) -> Tensor:
    """fc2(swiglu(fc1(x)))."""
    if (dtype := product_dtype(x)) and (weights := chain_weights(fc1, fc2, x, dtype)):
        chain = Chain(x, dtype)
        add_gate(chain, weights[0])
        return chain.finish(weights[1])[0]
    is_fused = matvec_serves(fc1, x) and _has_halves(len(fc1.weight))
    return call_linear(fc2, matvec(x, fc1.weight, True) if is_fused else swiglu(fc1(x)))


def chain_weights(fc1: nn.Module, fc2: nn.Module, x: Tensor, dtype: torch.dtype) -> Optional[tuple[Tensor, Tensor]]:
    """Theirs, if a `Chain` of that dtype can take the MLP."""
    first, second = linear_weight(fc1, x, dtype), linear_weight(fc2, x, dtype)
    return None if first is None or second is None or not _has_halves(first.shape[0]) else (first, second)


def add_gate(chain: Chain, weight: Tensor) -> None:
    """The MLP up to fc2."""
    chain.linear(weight)
    chain.operate(ops.swiglu.default, (chain.x,), ())


def _has_halves(width: int) -> bool:
    return width >= 2 and width % 2 == 0


@torch.library.register_fake(add_op_namespace_prefix("swiglu"))
def _forward_fake(x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


@torch.library.register_fake(add_op_namespace_prefix("swiglu_backward"))
def _backward_fake(dy: Tensor, x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _save_input(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, doutputs: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor]:
    return [_swiglu_backward(*doutputs, *ctx.saved_tensors)]


_swiglu = differentiable("swiglu", ops.swiglu.default, _save_input, _differentiate)
_swiglu_backward = gradient("swiglu", ops.swiglu_backward.default)
