"""`causal_conv1d_fn`, and what PyTorch needs to know about its operators."""

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from .._core.device import kernel_parameters, kernels_serve
from .._core.documents import number_documents
from .._core.operators import differentiable, gradient
from .._ops import add_op_namespace_prefix, ops
from .inputs import check_filter, check_sequences
from .states import continue_sequences, final_states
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
    *,
    dilation: int = 1,
    cu_seqlens: Optional[Tensor] = None,
) -> Any:
    """Convolve each channel with its own filter, over the present token and W - 1 earlier ones.

    Args:
        x: (B, C, L), with either the tokens or the channels innermost. y is laid out the same way.
        weight: (C, W), with W from 2 to 8. Its last column multiplies the present token.
        bias: (C,).
        seq_idx: (B, L) integers. A new document starts wherever they change, and a negative one marks padding.
        initial_states: (B, C, R), where R is (W - 1) dilation. The tokens before the first, and of its document.
        return_final_states: also return the last R tokens, in `final_states_out` if that is given. Those of an
            earlier document are zeros.
        activation: None, or "silu", which is also called "swish".
        dilation: how many tokens apart the taps are.
        cu_seqlens: (n + 1,) bounds of n sequences packed along L, with B = 1. The states then have n rows.

    Returns:
        y, or (y, final states), in the dtype of x. Differentiable in every floating-point argument.
    """
    reach = check_filter(x, weight, bias, activation, dilation)
    check_sequences(x, reach, seq_idx, cu_seqlens, initial_states, return_final_states, final_states_out)
    documents = number_documents(seq_idx, cu_seqlens, (x.shape[0], x.shape[2]), x.device)
    if documents is not None and dilation > 1:
        # Numbered afresh, since a tap can step over a short document to an earlier one with the same number.
        changes = documents != torch.cat([documents[:, :1], documents[:, :-1]], 1)
        documents = torch.where(documents >= 0, changes.cumsum(1), -1)

    def run(x: Tensor, history: Optional[Tensor], documents: Optional[Tensor]) -> Tensor:
        if not kernels_serve(x):
            return convolve(x, weight, bias, history, documents, activation is not None, dilation)
        channels_last = _is_channels_last(x) or dilation > 1
        parameters = kernel_parameters(x.dtype, weight, bias)
        return _convolve(x, *parameters, history, documents, activation is not None, channels_last, dilation)

    y = run(x, initial_states if cu_seqlens is None else None, documents)
    if cu_seqlens is not None and initial_states is not None:
        assert documents is not None
        y = continue_sequences(run, x, y, initial_states, documents, cu_seqlens)
    if not _is_channels_last(x):
        y = y.contiguous()
    elif y.stride(1) != 1:
        y = y.mT.contiguous().mT
    if not return_final_states:
        return y

    if final_states_out is None:
        return y, final_states(x, initial_states, reach, seq_idx, cu_seqlens)
    history = None if initial_states is None else initial_states.clone()  # the two may be one tensor
    return y, final_states_out.copy_(final_states(x, history, reach, seq_idx, cu_seqlens))


def _is_channels_last(x: Tensor) -> bool:
    return bool(x.stride(2) != 1 or x.shape[2] == 1)


def empty_signal(like: Tensor, channels_last: bool) -> Tensor:
    batch, channels, seqlen = like.shape
    return like.new_empty(batch, seqlen, channels).transpose(1, 2) if channels_last else like.new_empty(like.shape)


@torch.library.register_fake(add_op_namespace_prefix("causal_conv"))
def _forward_fake(x: Tensor, *rest: Any) -> Tensor:
    _, _, _, _, _, channels_last, *_ = rest
    return empty_signal(x, channels_last)


@torch.library.register_fake(add_op_namespace_prefix("causal_conv_backward"))
def _backward_fake(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Optional[Tensor], history: Optional[Tensor], *rest: Any
) -> list[Tensor]:
    _, _, channels_last, *_ = rest
    dparameters = [parameter.new_empty(parameter.shape) for parameter in (weight, bias) if parameter is not None]
    dhistory = [] if history is None else [empty_signal(history, channels_last)]
    return [empty_signal(x, channels_last), *dparameters, *dhistory]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, weight, bias, history, seq_idx, *ctx.settings = inputs
    # A copy, because callers write the final states over the initial ones.
    ctx.save_for_backward(x, weight, bias, None if history is None else history.clone(), seq_idx)


def _differentiate(ctx: Any, doutputs: Sequence[Tensor], needed: Sequence[bool]) -> list[Optional[Tensor]]:
    saved = ctx.saved_tensors
    gradients = iter(_convolve_backward(*doutputs, *saved, *ctx.settings))
    return [None if tensor is None else next(gradients) for tensor in saved[:4]]


_convolve = differentiable("causal_conv1d_fn", ops.causal_conv.default, _save_inputs, _differentiate)
_convolve_backward = gradient("causal_conv1d_fn", ops.causal_conv_backward.default)
