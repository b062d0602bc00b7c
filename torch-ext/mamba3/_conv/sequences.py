"""`causal_conv1d_fn`, and what PyTorch needs to know about its operators."""

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from .._core.device import kernel_parameters, kernels_serve
from .._core.operators import differentiable, gradient
from .._ops import add_op_namespace_prefix, ops
from .inputs import check_filter, check_sequences
from .torch_path import convolve


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Optional[Tensor] = None,
    seq_idx: Optional[Tensor] = None,
    initial_states: Optional[Tensor] = None,
    return_final_states: bool = False,
    final_states_out: Optional[Tensor] = None,
    activation: Optional[str] = None,
) -> Any:
    """Convolve each channel with its own filter, over the present token and the W - 1 before it.

    Args:
        x: (B, C, L), with either the tokens or the channels innermost. y is laid out the same way.
        weight: (C, W), with W from 2 to 4. Its last column multiplies the present token.
        bias: (C,).
        seq_idx: (B, L) integers. A new document starts wherever they change, and a negative one marks padding.
        initial_states: (B, C, W - 1). The tokens before the first, which are otherwise zero.
        return_final_states: also return the last W - 1 tokens, in `final_states_out` if that is given.
        activation: None, or "silu", which is also called "swish".

    Returns:
        y, or (y, final states), in the dtype of x. Differentiable in every floating-point argument.
    """
    check_filter(x, weight, bias, activation)
    before = weight.shape[1] - 1
    check_sequences(x, before + 1, seq_idx, initial_states, return_final_states, final_states_out)
    channels_last = x.stride(2) != 1 or x.shape[2] == 1
    silu = activation is not None
    if kernels_serve(x):
        weight, bias = kernel_parameters(x.dtype, weight, bias)
        y = _convolve(x, weight, bias, initial_states, seq_idx, silu, bool(channels_last))
    else:
        y = convolve(x, weight, bias, initial_states, seq_idx, silu)
        y = y.transpose(1, 2).contiguous().transpose(1, 2) if channels_last else y.contiguous()
    if not return_final_states:
        return y

    history = x.new_zeros(*x.shape[:2], before) if initial_states is None else initial_states
    final = torch.cat([history, x[:, :, -before:]], 2)[:, :, -before:].contiguous()
    return y, final if final_states_out is None else final_states_out.copy_(final)


def empty_signal(like: Tensor, channels_last: bool) -> Tensor:
    batch, channels, seqlen = like.shape
    return like.new_empty(batch, seqlen, channels).transpose(1, 2) if channels_last else like.new_empty(like.shape)


@torch.library.register_fake(add_op_namespace_prefix("causal_conv"))
def _forward_fake(x: Tensor, *rest: Any) -> Tensor:
    return empty_signal(x, rest[-1])


@torch.library.register_fake(add_op_namespace_prefix("causal_conv_backward"))
def _backward_fake(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Optional[Tensor], history: Optional[Tensor], *rest: Any
) -> list[Tensor]:
    dparameters = [parameter.new_empty(parameter.shape) for parameter in (weight, bias) if parameter is not None]
    return [empty_signal(x, rest[-1]), *dparameters, *([] if history is None else [empty_signal(history, rest[-1])])]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, weight, bias, history, seq_idx, *ctx.settings = inputs
    # A copy, because callers write the final states over the initial ones.
    ctx.save_for_backward(x, weight, bias, None if history is None else history.clone(), seq_idx)


def _differentiate(ctx: Any, doutputs: Sequence[Tensor], needed: Sequence[bool]) -> list[Optional[Tensor]]:
    saved = ctx.saved_tensors
    gradients = iter(_convolve_backward(*doutputs, *saved, *ctx.settings))
    return [None if tensor is None else next(gradients) for tensor in saved[:4]]


_convolve = differentiable(ops.causal_conv.default, _save_inputs, _differentiate)
_convolve_backward = gradient(ops.causal_conv_backward.default)
