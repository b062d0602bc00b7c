"""The chunked scan as a pair of operators.

As operators, they are opaque to torch.compile, so one graph serves every length. Only the inputs are kept for the
backward, which runs the scan again under autograd.
"""

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from .._core.device import without_autocast
from .._core.operators import differentiable, gradient
from .._ops import add_op_namespace_prefix, ops
from .call import mask_of, spread, unpack
from .chunked import chunked_scan
from .inputs import Options, output_layout, sizes_of
from .sizes import zero_state

_CALL_SCHEMA = (
    "Tensor[] tensors, int present, Tensor? cu_seqlens, int? chunk_size, "
    "bool interleaved, bool squash_angles, float norm_eps, bool keep_ranks"
)
torch.library.define(
    add_op_namespace_prefix("torch_forward"),
    f"({_CALL_SCHEMA}, bool return_state=True, bool batch_invariant=False) -> Tensor[]",
)
torch.library.define(
    add_op_namespace_prefix("torch_backward"), f"(Tensor?[] doutputs, bool[] wanted, {_CALL_SCHEMA}) -> Tensor[]"
)


def _compact(x: Tensor) -> Tensor:
    """A copy with the strides that the fake implementations promise, on axes of size 1 too."""
    return x.clone(memory_format=torch.contiguous_format)


def _read_settings(
    interleaved: bool,
    squash_angles: bool,
    norm_eps: float,
    keep_ranks: bool,
    return_state: bool = True,
    batch_invariant: bool = False,
) -> tuple[Options, bool, bool]:
    """The dispatcher leaves out arguments at the end that have their default."""
    return Options(interleaved, squash_angles, norm_eps, keep_ranks), return_state, batch_invariant


def traceable_forward(
    tensors: list[Tensor],
    present: int,
    cu_seqlens: Optional[Tensor],
    chunk_size: Optional[int],
    *settings: Any,
    is_differentiated: bool = True,
) -> list[Tensor]:
    """The forward as plain PyTorch, which every transform can follow."""
    inputs, initial_state = unpack(tensors, present)
    options, return_state, batch_invariant = _read_settings(*settings)
    with without_autocast(inputs.v.device):
        return chunked_scan(
            inputs, options, initial_state, cu_seqlens, chunk_size, return_state, batch_invariant, is_differentiated
        )


def _gradients(
    doutputs: Sequence[Optional[Tensor]], wanted: list[bool], leaves: list[Tensor], *call: Any, create_graph: bool
) -> list[Tensor]:
    results = traceable_forward(leaves, *call, any(dout is not None for dout in doutputs[1:]))
    pairs = [(out, dout) for out, dout in zip(results, doutputs) if out.requires_grad]
    outputs = [out for out, dout in pairs if dout is not None]
    seeds = [dout for _, dout in pairs if dout is not None]
    targets = [leaf for leaf, is_wanted in zip(leaves, wanted) if is_wanted]
    if not outputs:
        return [torch.zeros_like(target) for target in targets]
    with without_autocast(leaves[0].device):
        return list(torch.autograd.grad(outputs, targets, seeds, create_graph=create_graph, materialize_grads=True))


@torch.library.impl(add_op_namespace_prefix("torch_forward"), "default")
def _forward_op(*call: Any) -> list[Tensor]:
    y, *state = traceable_forward(*call, is_differentiated=False)
    return [y.detach(), *map(_compact, state)]


@torch.library.impl(add_op_namespace_prefix("torch_backward"), "default")
def _backward_op(
    doutputs: list[Optional[Tensor]],
    wanted: list[bool],
    tensors: list[Tensor],
    present: int,
    cu_seqlens: Optional[Tensor],
    *settings: Any,
) -> list[Tensor]:
    # Inside an operator autograd is switched off in the dispatcher. Leaving inference mode switches it back on.
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [
            (tensor.clone() if tensor.is_inference() else tensor).detach().requires_grad_(is_wanted)
            for tensor, is_wanted in zip(tensors, wanted)
        ]
        gradients = _gradients(doutputs, wanted, leaves, present, cu_seqlens, *settings, create_graph=False)
    return [_compact(x.detach()) for x in gradients]


@torch.library.register_fake(add_op_namespace_prefix("torch_forward"))
def _forward_fake(
    tensors: list[Tensor], present: int, cu_seqlens: Optional[Tensor], chunk_size: Optional[int], *settings: Any
) -> list[Tensor]:
    sizes, (options, return_state, _) = sizes_of(unpack(tensors, present)[0], cu_seqlens), _read_settings(*settings)
    y = tensors[0].new_empty(output_layout(sizes, options.keep_ranks)[1])
    return [y, *zero_state(sizes)] if return_state else [y]


@torch.library.register_fake(add_op_namespace_prefix("torch_backward"))
def _backward_fake(doutputs: Any, wanted: list[bool], tensors: list[Tensor], *call: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, is_wanted in zip(tensors, wanted) if is_wanted]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    tensors, ctx.present, cu_seqlens, *ctx.settings, _, _ = inputs
    ctx.save_for_backward(cu_seqlens, *tensors)
    # Zeros in place of an unused output's gradient would spread that output's NaNs.
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, doutputs: Sequence[Any], needed: Sequence[bool]) -> list[Optional[Tensor]]:
    cu_seqlens, *tensors = ctx.saved_tensors
    wanted = list(needed[: len(tensors)])
    call = (ctx.present, cu_seqlens, *ctx.settings)
    if torch.is_grad_enabled():
        # A second derivative needs the graph. The views keep the gradients apart when one tensor is given twice.
        gradients = _gradients(doutputs, wanted, [x.view_as(x) for x in tensors], *call, create_graph=True)
    else:
        gradients = backward(list(doutputs), wanted, tensors, *call)
    return spread(gradients, mask_of(wanted), len(wanted))


forward = differentiable("the scan", ops.torch_forward.default, _save_inputs, _differentiate)
backward = gradient("the scan's explicit or compiled backward", ops.torch_backward.default)
