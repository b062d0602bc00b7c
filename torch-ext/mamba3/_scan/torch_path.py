"""The `torch` path: the chunked scan as a pair of operators.

As operators, they are opaque to torch.compile, so one graph serves every length. Only the inputs are kept for the
backward, which runs the scan again under autograd.
"""

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from .._core.device import without_autocast
from .._ops import add_op_namespace_prefix, ops
from .._state import State
from .call import Inputs, Options
from .chunked import chunked_scan
from .packing import STATE_COUNT, fake_outputs, mask_of, pack, spread, unpack

_CALL_SCHEMA = (
    "Tensor[] tensors, int present, Tensor? cu_seqlens, int? chunk_size, "
    "bool interleaved, bool squash_angles, float norm_eps, bool keep_ranks"
)
torch.library.define(add_op_namespace_prefix("torch_forward"), f"({_CALL_SCHEMA}) -> Tensor[]")
torch.library.define(
    add_op_namespace_prefix("torch_backward"), f"(Tensor?[] doutputs, bool[] wanted, {_CALL_SCHEMA}) -> Tensor[]"
)


def forward(
    inputs: Inputs,
    options: Options,
    initial_state: Optional[State],
    cu_seqlens: Optional[Tensor],
    return_state: bool,
    *,
    chunk_size: Optional[int] = None,
) -> tuple[Tensor, Optional[State]]:
    tensors, present = pack(inputs, initial_state)
    y, *state = ops.torch_forward(tensors, present, cu_seqlens, chunk_size, *options)
    return y, State(*state) if return_state else None


def backward(
    dy: Tensor,
    dstate: Optional[Sequence[Optional[Tensor]]],
    inputs: Inputs,
    options: Options,
    initial_state: Optional[State],
    cu_seqlens: Optional[Tensor],
) -> tuple[Inputs, Optional[State]]:
    tensors, present = pack(inputs, initial_state)
    doutputs = [dy, *([None] * STATE_COUNT if dstate is None else dstate)]
    with torch.no_grad():
        gradients = ops.torch_backward(doutputs, [True] * len(tensors), tensors, present, cu_seqlens, None, *options)
    return unpack(gradients, present)


def _compact(x: Tensor) -> Tensor:
    """A copy with the strides that the fake implementations promise, on axes of size 1 too."""
    return x.clone(memory_format=torch.contiguous_format)


def _outputs(
    tensors: list[Tensor], present: int, cu_seqlens: Optional[Tensor], chunk_size: Optional[int], *options: Any
) -> list[Tensor]:
    inputs, initial_state = unpack(tensors, present)
    with without_autocast(inputs.v.device):
        y, state = chunked_scan(inputs, Options(*options), initial_state, cu_seqlens, chunk_size)
    return [y, *state]


def _gradients(
    doutputs: Sequence[Optional[Tensor]], wanted: list[bool], leaves: list[Tensor], *call: Any, create_graph: bool
) -> list[Tensor]:
    pairs = [(out, dout) for out, dout in zip(_outputs(leaves, *call), doutputs) if out.requires_grad]
    outputs = [out for out, dout in pairs if dout is not None]
    seeds = [dout for _, dout in pairs if dout is not None]
    targets = [leaf for leaf, is_wanted in zip(leaves, wanted) if is_wanted]
    if not outputs:
        return [torch.zeros_like(target) for target in targets]
    with without_autocast(leaves[0].device):
        return list(torch.autograd.grad(outputs, targets, seeds, create_graph=create_graph, materialize_grads=True))


@torch.library.impl(add_op_namespace_prefix("torch_forward"), "default")
def _forward_op(*call: Any) -> list[Tensor]:
    return [_compact(output) for output in _outputs(*call)]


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
    return [_compact(gradient.detach()) for gradient in gradients]


@torch.library.register_fake(add_op_namespace_prefix("torch_forward"))
def _forward_fake(
    tensors: list[Tensor], present: int, cu_seqlens: Optional[Tensor], chunk_size: Optional[int], *options: Any
) -> list[Tensor]:
    return fake_outputs(tensors, present, cu_seqlens, Options(*options))


@torch.library.register_fake(add_op_namespace_prefix("torch_backward"))
def _backward_fake(doutputs: Any, wanted: list[bool], tensors: list[Tensor], *call: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, is_wanted in zip(tensors, wanted) if is_wanted]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    tensors, ctx.present, cu_seqlens, *ctx.settings = inputs
    ctx.save_for_backward(cu_seqlens, *tensors)
    # Zeros in place of an unused output's gradient would spread that output's NaNs.
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, doutputs: list[Optional[Tensor]]) -> tuple[Any, ...]:
    cu_seqlens, *tensors = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[0])
    call = (ctx.present, cu_seqlens, *ctx.settings)
    if torch.is_grad_enabled():
        # A second derivative needs the graph. The views keep the gradients apart when one tensor is given twice.
        gradients = _gradients(doutputs, wanted, [x.view_as(x) for x in tensors], *call, create_graph=True)
    else:
        gradients = ops.torch_backward(doutputs, wanted, tensors, *call)
    return (spread(gradients, mask_of(wanted), len(wanted)), *[None] * len(call))


torch.library.register_autograd(add_op_namespace_prefix("torch_forward"), _differentiate, setup_context=_save_inputs)
