"""What PyTorch needs to know about the scan's operators. Each path has a pair, with the same arguments."""

import functools
from typing import Any, Callable, Optional

import torch
from torch import Tensor

from .._core.device import without_autocast
from .._ops import add_op_namespace_prefix, ops
from . import torch_path
from .inputs import ScanInputs, real_dtype

_COUNT = len(ScanInputs._fields)
_ARGUMENTS = (
    "Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? delta_bias, "
    "Tensor? initial_state, bool delta_softplus"
)
torch.library.define(
    add_op_namespace_prefix("torch_selective_forward"),
    f"({_ARGUMENTS}, bool keep_checkpoints) -> (Tensor, Tensor, Tensor)",
)
torch.library.define(
    add_op_namespace_prefix("torch_selective_backward"),
    f"({_ARGUMENTS}, Tensor checkpoints, Tensor dy, Tensor? dlast) -> Tensor[]",
)


@torch.library.impl(add_op_namespace_prefix("torch_selective_forward"), "default")
def _torch_forward(*call: Any) -> tuple[Tensor, Tensor, Tensor]:
    with without_autocast(call[0].device):
        return torch_path.forward(ScanInputs(*call[:_COUNT]), *call[_COUNT:])


@torch.library.impl(add_op_namespace_prefix("torch_selective_backward"), "default")
def _torch_backward(*call: Any) -> list[Tensor]:
    with without_autocast(call[0].device):
        return torch_path.backward(ScanInputs(*call[:_COUNT]), *call[_COUNT:])


def _kernel_checkpoints(inputs: ScanInputs, keep: bool) -> Tensor:
    """As Shape::checkpoint_floats in selective_scan/scan.h counts them."""
    (batch, dim, length), groups = inputs.u.shape, torch_path.count_groups(inputs)
    channels = groups * ((dim // groups + 31) // 32 * 32)
    count = batch * channels * torch.sym_max(1, (length + 63) // 64) * ((inputs.A.shape[1] + 3) // 4 * 4)
    return inputs.u.new_empty(count if keep else 0, dtype=torch.float32)


def _forward_fake(empty_checkpoints: Callable[[ScanInputs, bool], Tensor], *call: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs = ScanInputs(*call[:_COUNT])
    last = inputs.u.new_empty(inputs.u.shape[0], *inputs.A.shape, dtype=real_dtype(inputs.u))
    return torch_path.empty_in_layout_of(inputs.u), last, empty_checkpoints(inputs, call[-1])


def _backward_fake(*call: Any) -> list[Tensor]:
    return torch_path.empty_gradients(ScanInputs(*call[:_COUNT]))


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, ctx.softplus, ctx.has_checkpoints = inputs
    ctx.save_for_backward(*tensors, output[2])
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(
    forward: Any, backward: Any, ctx: Any, dy: Optional[Tensor], dlast: Optional[Tensor], _: Any
) -> tuple[Optional[Tensor], ...]:
    *tensors, checkpoints = ctx.saved_tensors
    if not ctx.has_checkpoints:  # a graph that was traced for inference
        checkpoints = forward(*tensors, ctx.softplus, True)[2]
    dy = torch.zeros_like(tensors[0]) if dy is None else dy
    gradients = iter(backward(*tensors, ctx.softplus, checkpoints, dy, dlast))
    return *[None if tensor is None else next(gradients) for tensor in tensors], None, None


def _refuse_second_derivative(ctx: Any, *dgradients: Any) -> None:
    raise RuntimeError("mamba3: selective_scan_fn has no second derivative; selective_scan_reference has one")


torch.library.register_fake(
    add_op_namespace_prefix("torch_selective_forward"), functools.partial(_forward_fake, torch_path.empty_checkpoints)
)
torch.library.register_fake(add_op_namespace_prefix("torch_selective_backward"), _backward_fake)
torch.library.register_autograd(
    add_op_namespace_prefix("torch_selective_forward"),
    functools.partial(_differentiate, ops.torch_selective_forward, ops.torch_selective_backward),
    setup_context=_save_inputs,
)
torch.library.register_autograd(add_op_namespace_prefix("torch_selective_backward"), _refuse_second_derivative)

torch.library.register_fake(
    add_op_namespace_prefix("selective_forward"), functools.partial(_forward_fake, _kernel_checkpoints)
)
torch.library.register_fake(add_op_namespace_prefix("selective_backward"), _backward_fake)
torch.library.register_autograd(
    add_op_namespace_prefix("selective_forward"),
    functools.partial(_differentiate, ops.selective_forward, ops.selective_backward),
    setup_context=_save_inputs,
)
torch.library.register_autograd(add_op_namespace_prefix("selective_backward"), _refuse_second_derivative)
