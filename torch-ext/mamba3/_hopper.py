"""The `hopper` path: what PyTorch needs to know about its operators."""

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from ._inputs import Inputs, Options
from ._ops import add_op_namespace_prefix, ops
from ._packing import STATE_COUNT, fake_outputs, mask_of, pack, spread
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
    raise NotImplementedError


@torch.library.register_fake(add_op_namespace_prefix("hopper_forward"))
def _forward_fake(tensors: list[Tensor], present: int, cu_seqlens: Optional[Tensor], *settings: Any) -> list[Tensor]:
    *options, return_state = settings
    outputs = fake_outputs(tensors, present, cu_seqlens, Options(*options))
    return outputs if return_state else outputs[:1]


@torch.library.register_fake(add_op_namespace_prefix("hopper_prefill"))
def _prefill_fake(tensors: list[Tensor], present: int, cu_seqlens: Optional[Tensor], *rest: Any) -> Tensor:
    return fake_outputs(tensors, present, cu_seqlens, Options(*rest[: len(Options._fields)]))[0]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    tensors, ctx.present, cu_seqlens, *ctx.options, _ = inputs
    ctx.save_for_backward(cu_seqlens, *tensors)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, doutputs: list[Optional[Tensor]]) -> tuple[Any, ...]:
    cu_seqlens, *tensors = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[0])
    doutputs = [*doutputs, *[None] * STATE_COUNT][: 1 + STATE_COUNT]
    gradients = ops.torch_backward(doutputs, wanted, tensors, ctx.present, cu_seqlens, None, *ctx.options)
    return (spread(gradients, mask_of(wanted), len(wanted)), *[None] * 7)


torch.library.register_autograd(add_op_namespace_prefix("hopper_forward"), _differentiate, setup_context=_save_inputs)
