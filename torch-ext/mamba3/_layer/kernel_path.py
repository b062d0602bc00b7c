"""The layer on the `hopper` and `portable` paths: one operator from `in_proj`'s output to `out_proj`'s input."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from .._core.checks import check_tensor
from .._ops import add_op_namespace_prefix, ops
from .._scan.call import Inputs, prepare_state
from .._scan.kernel_path import refuse_second_derivative, route_for
from .._scan.packing import STATE_COUNT, mask_of, spread, zero_state
from .._scan.pool import check_slots
from .._state import State
from .mixer import MIXER_TENSOR_COUNT, Mixer

_FIELD_COUNT = 1 + MIXER_TENSOR_COUNT + STATE_COUNT
_B_BIAS = 1 + Mixer._fields.index("B_bias")


class _Settings(NamedTuple):
    """The arguments that follow the tensors in every operator."""

    path: str
    tf32: bool
    headdim: int
    ngroups: int
    num_angles: int
    B_eps: float
    C_eps: float
    norm_eps: float
    A_floor: float
    softplus_A: bool


def forward(
    path: str,
    projected: Tensor,
    mixer: Mixer,
    starts: Optional[Tensor],
    cu_seqlens: Optional[Tensor],
    initial_state: Optional[Sequence[Tensor]],
    return_state: bool,
) -> tuple[Tensor, Optional[State]]:
    settings = _settings_of(path, projected, mixer)
    if initial_state is not None:
        outline = _outline(projected, mixer.B_bias, settings)
        initial_state = prepare_state("initial_state", initial_state, outline, _count(projected, cu_seqlens))
    y, *state = ops.layer_forward(*_pack(projected, mixer, initial_state), starts, cu_seqlens, *settings, return_state)
    return y, State(*state) if return_state else None


def prefill(
    path: str,
    projected: Tensor,
    mixer: Mixer,
    starts: Optional[Tensor],
    cu_seqlens: Optional[Tensor],
    state: Sequence[Tensor],
    slots: Optional[Tensor],
    has_state: Optional[Tensor],
) -> Tensor:
    settings, sequences = _settings_of(path, projected, mixer), _count(projected, cu_seqlens)
    pool = prepare_state("state", state, _outline(projected, mixer.B_bias, settings), None)
    if has_state is not None:
        check_tensor("has_state", has_state, (torch.bool,), projected.device, ("n,", (sequences,)))
    check_slots(slots, pool, sequences)
    return ops.layer_prefill(*_pack(projected, mixer, None), starts, cu_seqlens, *settings, *pool, slots, has_state)


def _settings_of(path: str, projected: Tensor, mixer: Mixer) -> _Settings:
    return _Settings(
        *route_for(path, projected.dtype),
        mixer.headdim,
        mixer.ngroups,
        mixer.num_angles,
        mixer.B_eps,
        mixer.C_eps,
        mixer.norm_eps,
        mixer.A_floor,
        mixer.A_activation == "softplus",
    )


def _pack(projected: Tensor, mixer: Mixer, state: Optional[Sequence[Tensor]]) -> tuple[list[Any], int]:
    fields = [projected, *mixer[:MIXER_TENSOR_COUNT], *(state or ())]
    return [field for field in fields if field is not None], mask_of([field is not None for field in fields])


def _count(projected: Tensor, cu_seqlens: Optional[Tensor]) -> int:
    return projected.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def _outline(projected: Tensor, B_bias: Tensor, settings: _Settings) -> Inputs:
    """The scan's inputs as far as a state's shape depends on them, with no memory behind them."""
    (batch, seqlen, _), (nheads, rank, d_state) = projected.shape, B_bias.shape
    blank = projected.new_empty(())
    keys = blank.expand(batch, seqlen, rank, settings.ngroups, d_state)
    values = blank.expand(batch, seqlen, nheads, settings.headdim)
    return Inputs(keys, keys, values, blank, blank, blank, angles=blank.expand(batch, seqlen, 1, settings.num_angles))


@torch.library.register_fake(add_op_namespace_prefix("layer_forward"))
def _forward_fake(
    tensors: list[Tensor], present: int, starts: Optional[Tensor], cu_seqlens: Optional[Tensor], *rest: Any
) -> list[Tensor]:
    *settings, return_state = rest
    outline = _outline(tensors[0], tensors[_B_BIAS], _Settings(*settings))
    state = zero_state(outline, _count(tensors[0], cu_seqlens)) if return_state else ()
    return [outline.v.new_empty(outline.v.shape), *state]


@torch.library.register_fake(add_op_namespace_prefix("layer_backward"))
def _backward_fake(
    tensors: list[Tensor], present: int, starts: Optional[Tensor], cu_seqlens: Optional[Tensor], *rest: Any
) -> list[Tensor]:
    wanted, fields = rest[len(_Settings._fields)], spread(tensors, present, _FIELD_COUNT)
    return [field.new_empty(field.shape) for index, field in enumerate(fields) if wanted >> index & 1]


@torch.library.register_fake(add_op_namespace_prefix("layer_prefill"))
def _prefill_fake(*call: Any) -> Tensor:
    return _forward_fake(*call[: 4 + len(_Settings._fields)], False)[0]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    tensors, ctx.present, starts, cu_seqlens, *settings, _ = inputs
    ctx.settings = _Settings(*settings)
    ctx.save_for_backward(starts, cu_seqlens, *tensors)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, doutputs: list[Optional[Tensor]]) -> tuple[Any, ...]:
    starts, cu_seqlens, *tensors = ctx.saved_tensors
    dy, *dstate = doutputs
    if dy is None:
        dy = torch.zeros_like(_outline(tensors[0], tensors[_B_BIAS], ctx.settings).v)
    needed = ctx.needs_input_grad[0]
    wanted = mask_of(spread(needed, ctx.present, _FIELD_COUNT))
    gradients = ops.layer_backward(
        tensors, ctx.present, starts, cu_seqlens, *ctx.settings, wanted, dy, *(dstate or [None] * STATE_COUNT)
    )
    return spread(gradients, mask_of(needed), len(needed)), None, None, None, *[None] * len(ctx.settings), None


torch.library.register_autograd(add_op_namespace_prefix("layer_forward"), _differentiate, setup_context=_save_inputs)
torch.library.register_autograd(add_op_namespace_prefix("layer_backward"), refuse_second_derivative)
