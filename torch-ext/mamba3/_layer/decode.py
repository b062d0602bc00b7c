"""Decoding, from `in_proj`'s output to `out_proj`'s input. On the step kernel, that is one launch."""

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._scan.decode import PLAIN_TENSORS, check_step, is_traced, step
from .._scan.plan import choose_path
from .mixer import MIXER_TENSOR_COUNT, Mixer, check_mixer, projection_widths, scan_arguments

_PLAIN_OR_ABSENT = PLAIN_TENSORS | {type(None)}
_repeat_layer_step = ops.repeat_layer_step.default


def mix_step(
    projected: Tensor,
    mixer: Mixer,
    state: Sequence[Tensor],
    slots: Optional[Tensor],
    out_slots: Optional[Tensor],
    seed: Optional[Tensor],
) -> Tensor:
    """From (B, width) or (B, S, width) to the same with H * P, advancing `state` in place.

    The caller has switched autograd off.
    """
    nheads, rank, d_state = mixer.B_bias.shape
    path = choose_path(
        "step",
        headdim=mixer.headdim,
        d_state=d_state,
        num_angles=mixer.num_angles,
        mimo_rank=rank,
        dtype=projected.dtype,
        device=projected.device,
        path=None if mixer.path == "hopper" else mixer.path,  # which has no step of its own
    )
    y_shape = (*projected.shape[:-1], nheads * mixer.headdim)
    if path == "torch" or 0 in y_shape:
        arguments = {**scan_arguments(_with_token_axis(projected), mixer), "path": path}
        return step(**arguments, state=state, slots=slots, out_slots=out_slots, seed=seed).reshape(y_shape)

    tensors: list[Any] = [projected, *[x for x in mixer[:MIXER_TENSOR_COUNT] if x is not None]]
    sizes = mixer.headdim, mixer.ngroups, mixer.num_angles
    switches = mixer.mimo_x is not None, mixer.norm_weight is not None, mixer.A_activation == "softplus"
    call = tensors, *sizes, *switches, mixer.B_eps, mixer.C_eps, mixer.norm_eps, mixer.A_floor
    y = projected.new_empty(y_shape)
    indices = slots, out_slots, seed
    # As in `step`, a call like one that has been checked is not checked again.
    if not (_is_plain(tensors, state, *indices) and _repeat_layer_step(*call, *state, y, *indices)):
        _check(_with_token_axis(projected), mixer, state, *indices)
        ops.layer_step(*call, *state, y, *indices)
    return y


def _with_token_axis(projected: Tensor) -> Tensor:
    return projected.unsqueeze(1) if projected.dim() == 2 else projected


def _is_plain(tensors: list[Tensor], state: Any, *indices: Any) -> bool:
    if is_traced() or not isinstance(state, (tuple, list)) or len(state) != 4:
        return False
    return PLAIN_TENSORS.issuperset(map(type, (*tensors, *state))) and _PLAIN_OR_ABSENT.issuperset(map(type, indices))


def _check(
    projected: Tensor,
    mixer: Mixer,
    state: Sequence[Tensor],
    slots: Optional[Tensor],
    out_slots: Optional[Tensor],
    seed: Optional[Tensor],
) -> None:
    """The checks of `step`, on views of the projection, so that nothing is launched."""
    check_mixer(projected, mixer)
    nheads, rank, d_state = mixer.B_bias.shape
    widths = projection_widths(nheads, mixer.headdim, rank, mixer.ngroups, d_state, mixer.num_angles)
    _, x, B, _, dt, _, _, angles = projected[..., : sum(widths)].split(widths, -1)
    keys = torch.unflatten(B, -1, (rank, mixer.ngroups, d_state))
    values = torch.unflatten(x, -1, (nheads, mixer.headdim))
    options = {"angles": angles, "norm_eps": mixer.norm_eps}
    check_step(keys, keys, values, dt.mT, dt.mT, dt.mT, state, slots, out_slots, None, seed, mixer.chunk_size, options)


@torch.library.register_fake(add_op_namespace_prefix("layer_step"))
def _layer_step_fake(*call: Any) -> None:
    return None
