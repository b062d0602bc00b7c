"""The loss as a pair of operators, which torch.compile cannot see into, so that one graph serves every length.

A summed loss has its gradients but for one factor, so the forward finds them while it holds each slice's logits. That
makes three products in all. A loss per token needs its logits again in the backward, which makes four.
"""

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from .._core.device import without_autocast
from .._core.operators import differentiable, gradient
from .._ops import add_op_namespace_prefix, ops
from .slices import empty_results, sweep

_INPUTS = "Tensor hidden, Tensor weight, Tensor labels, int ignore_index, ScalarType dtype"
_WANTS = "bool wants_dhidden, bool wants_dweight"
torch.library.define(
    add_op_namespace_prefix("linear_cross_entropy"),
    f"({_INPUTS}, bool is_summed, {_WANTS}) -> (Tensor, Tensor, Tensor)",
)
torch.library.define(
    add_op_namespace_prefix("linear_cross_entropy_backward"),
    f"({_INPUTS}, Tensor dlosses, {_WANTS}) -> (Tensor, Tensor)",
)


@torch.library.impl(add_op_namespace_prefix("linear_cross_entropy"), "default")
def _forward(hidden: Tensor, weight: Tensor, labels: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    ignore_index, dtype, is_summed, *wants = rest
    with without_autocast(hidden.device):
        losses, dhidden, dweight = sweep(hidden, weight, labels, None, ignore_index, dtype, *wants)
    return losses.sum() if is_summed else losses, dhidden, dweight


@torch.library.impl(add_op_namespace_prefix("linear_cross_entropy_backward"), "default")
def _backward(hidden: Tensor, weight: Tensor, labels: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    ignore_index, dtype, dlosses, *wants = rest
    # The gradients of the logits are stored in 16 bits, so the largest factor is applied after the products.
    largest = torch.cat([dlosses.abs(), dlosses.new_full((1,), torch.finfo(dlosses.dtype).tiny)]).max()
    with without_autocast(hidden.device):
        _, dhidden, dweight = sweep(hidden, weight, labels, dlosses / largest, ignore_index, dtype, *wants)
    return dhidden.mul_(largest), dweight.mul_(largest)


@torch.library.register_fake(add_op_namespace_prefix("linear_cross_entropy"))
def _forward_fake(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    losses, dhidden, dweight = empty_results(hidden, weight, *rest[-2:])
    return losses.new_empty(()) if rest[-3] else losses, dhidden, dweight


@torch.library.register_fake(add_op_namespace_prefix("linear_cross_entropy_backward"))
def _backward_fake(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return empty_results(hidden, weight, *rest[-2:])[1:]


def _save(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.settings, ctx.has_gradients = inputs[3:5], inputs[6:]
    ctx.save_for_backward(*inputs[:3], *outputs[1:])
    ctx.mark_non_differentiable(*outputs[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, doutputs: Sequence[Any], needed: Sequence[bool]) -> list[Optional[Tensor]]:
    (hidden, weight, labels, *gradients), dloss, needed = ctx.saved_tensors, doutputs[0], tuple(needed[:2])
    if dloss is None:
        return []
    # Under create_graph, the operator is what refuses a second derivative.
    if ctx.has_gradients == needed and not torch.is_grad_enabled():
        gradients = [x * dloss for x in gradients]
    else:
        gradients = _loss_backward(hidden, weight, labels, *ctx.settings, dloss.expand(labels.shape), *needed)
    return [x.to(like.dtype) if is_needed else None for x, like, is_needed in zip(gradients, (hidden, weight), needed)]


loss = differentiable("linear_cross_entropy", ops.linear_cross_entropy.default, _save, _differentiate)
_loss_backward = gradient("linear_cross_entropy", ops.linear_cross_entropy_backward.default)
