"""The `hopper` path: what PyTorch needs to know about its operators."""

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from ._inputs import Inputs, Options, output_layout
from ._ops import add_op_namespace_prefix, ops
from ._packing import INPUT_COUNT, STATE_COUNT, fake_outputs, mask_of, pack, spread, unpack
from ._state import State


def forward(
    inputs: Inputs, options: Options, initial_state: Optional[State], cu_seqlens: Optional[Tensor], return_state: bool
) -> tuple[Tensor, Optional[State]]:
    y, *state = ops.hopper_forward(*pack(inputs, initial_state), cu_seqlens, *options, return_state)
    return y, State(*state) if return_state else None


def prefill(
    inputs: Inputs,
    options: Options,
    pool: State,
    slots: Optional[Tensor],
    has_state: Optional[Tensor],
    cu_seqlens: Optional[Tensor],
) -> Tensor:
    return ops.hopper_prefill(*pack(inputs, None), cu_seqlens, *options, *pool, slots, has_state)


def backward(
    dy: Tensor,
    dstate: Optional[Sequence[Optional[Tensor]]],
    inputs: Inputs,
    options: Options,
    initial_state: Optional[State],
    cu_seqlens: Optional[Tensor],
) -> tuple[Inputs, Optional[State]]:
    tensors, present = pack(inputs, initial_state)
    with torch.no_grad():
        gradients = ops.hopper_backward(
            tensors, present, cu_seqlens, *options, present, dy, *(dstate or [None] * STATE_COUNT)
        )
    return unpack(gradients, present)


@torch.library.register_fake(add_op_namespace_prefix("hopper_forward"))
def _forward_fake(tensors: list[Tensor], present: int, cu_seqlens: Optional[Tensor], *settings: Any) -> list[Tensor]:
    *options, return_state = settings
    outputs = fake_outputs(tensors, present, cu_seqlens, Options(*options))
    return outputs if return_state else outputs[:1]


@torch.library.register_fake(add_op_namespace_prefix("hopper_backward"))
def _backward_fake(tensors: list[Tensor], present: int, cu_seqlens: Optional[Tensor], *rest: Any) -> list[Tensor]:
    wanted = rest[len(Options._fields)]
    fields = spread(tensors, present, INPUT_COUNT + STATE_COUNT)
    return [field.new_empty(field.shape) for index, field in enumerate(fields) if wanted >> index & 1]


@torch.library.register_fake(add_op_namespace_prefix("hopper_prefill"))
def _prefill_fake(tensors: list[Tensor], present: int, cu_seqlens: Optional[Tensor], *rest: Any) -> Tensor:
    return fake_outputs(tensors, present, cu_seqlens, Options(*rest[: len(Options._fields)]))[0]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    tensors, ctx.present, cu_seqlens, *ctx.options, _ = inputs
    ctx.save_for_backward(cu_seqlens, *tensors)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, doutputs: list[Optional[Tensor]]) -> tuple[Any, ...]:
    cu_seqlens, *tensors = ctx.saved_tensors
    dy, *dstate = doutputs
    if dy is None:
        inputs, _ = unpack(tensors, ctx.present)
        dy = inputs.v.new_zeros(output_layout(inputs, Options(*ctx.options))[1])
    needed = ctx.needs_input_grad[0]
    wanted = mask_of(spread(needed, ctx.present, INPUT_COUNT + STATE_COUNT))
    gradients = ops.hopper_backward(
        tensors, ctx.present, cu_seqlens, *ctx.options, wanted, dy, *(dstate or [None] * STATE_COUNT)
    )
    return spread(gradients, mask_of(needed), len(needed)), None, None, *[None] * len(ctx.options), None


def _refuse_second_derivative(ctx: Any, *dgradients: Any) -> None:
    raise RuntimeError('mamba3: the hopper kernels have no second derivative; path="torch" has one')


torch.library.register_autograd(add_op_namespace_prefix("hopper_forward"), _differentiate, setup_context=_save_inputs)
torch.library.register_autograd(add_op_namespace_prefix("hopper_backward"), _refuse_second_derivative)
