"""What PyTorch needs to know about the scan's operators. Each path has a pair, with the same arguments."""

import functools
from collections.abc import Sequence
from typing import Any, Callable, Optional

import torch
from torch import Tensor

from .._core.checks import arithmetic_dtype
from .._core.device import without_autocast
from .._core.operators import differentiable, gradient
from .._ops import add_op_namespace_prefix, ops
from . import torch_path
from .inputs import ScanInputs

_COUNT = len(ScanInputs._fields)
_ARGUMENTS = (
    "Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? delta_bias, "
    "Tensor? initial_state, bool delta_softplus"
)
_DOCUMENTS = "Tensor? seq_idx=None, Tensor? cu_seqlens=None"
torch.library.define(
    add_op_namespace_prefix("torch_selective_forward"),
    f"({_ARGUMENTS}, bool keep_checkpoints, {_DOCUMENTS}) -> (Tensor, Tensor, Tensor)",
)
torch.library.define(
    add_op_namespace_prefix("torch_selective_backward"),
    f"({_ARGUMENTS}, Tensor checkpoints, Tensor dy, Tensor? dlast, {_DOCUMENTS}) -> Tensor[]",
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
    _, keep_checkpoints, _, cu_seqlens, *_ = *call[_COUNT:], None, None
    rows = inputs.u.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    last = inputs.u.new_empty(rows, *inputs.A.shape, dtype=arithmetic_dtype(inputs.u.dtype))
    return torch_path.empty_in_layout_of(inputs.u), last, empty_checkpoints(inputs, keep_checkpoints)


def _backward_fake(*call: Any) -> list[Tensor]:
    return torch_path.empty_gradients(ScanInputs(*call[:_COUNT]))


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, ctx.softplus, ctx.has_checkpoints, seq_idx, cu_seqlens = inputs
    ctx.save_for_backward(*tensors, output[2], seq_idx, cu_seqlens)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _scan_on(forward: Any, backward: Any) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    run_backward = gradient("selective_scan_fn", backward)

    def differentiate(ctx: Any, doutputs: Sequence[Optional[Tensor]], needed: Sequence[bool]) -> list[Optional[Tensor]]:
        (*tensors, checkpoints, seq_idx, cu_seqlens), (dy, dlast, _) = ctx.saved_tensors, doutputs
        if not ctx.has_checkpoints:  # the forward could not know that it would be differentiated
            checkpoints = forward(*tensors, ctx.softplus, True, seq_idx, cu_seqlens)[2]
        dy = torch.zeros_like(tensors[0]) if dy is None else dy
        gradients = iter(run_backward(*tensors, ctx.softplus, checkpoints, dy, dlast, seq_idx, cu_seqlens))
        return [None if tensor is None else next(gradients) for tensor in tensors]

    return differentiable("selective_scan_fn", forward, _save_inputs, differentiate)


torch.library.register_fake(
    add_op_namespace_prefix("torch_selective_forward"), functools.partial(_forward_fake, torch_path.empty_checkpoints)
)
torch.library.register_fake(add_op_namespace_prefix("torch_selective_backward"), _backward_fake)
torch.library.register_fake(
    add_op_namespace_prefix("selective_forward"), functools.partial(_forward_fake, _kernel_checkpoints)
)
torch.library.register_fake(add_op_namespace_prefix("selective_backward"), _backward_fake)
scan_in_torch = _scan_on(ops.torch_selective_forward.default, ops.torch_selective_backward.default)
scan_on_kernels = _scan_on(ops.selective_forward.default, ops.selective_backward.default)
