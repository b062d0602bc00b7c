"""Decoding, from `in_proj`'s output to `out_proj`'s input. On the step kernel, that is one launch."""

from typing import Any, Optional

from torch import Tensor

from .._core.checks import check_cu_seqlens, check_range, check_tensor, check_written
from .._core.device import kernels_serve
from .._core.internals import is_plain_eager
from .._core.operators import unrecorded
from .._ops import ops
from .._scan.call import Targets
from .._scan.decode import PLAIN_TENSORS, check_step_targets, count_writes, may_repeat_with
from .._scan.ring import MAX_DRAFT, Ring
from .kernel_path import step_settings
from .mixer import MIXER_TENSOR_COUNT, Mixer
from .mixing import prepare

_KERNEL_PATHS = (None, "hopper", "portable")
_PLAIN_OR_ABSENT = PLAIN_TENSORS | {type(None)}
_repeat_layer_step = unrecorded(ops.repeat_layer_step.default)


def mix_step(
    projected: Tensor,
    mixer: Mixer,
    state: Any,
    slots: Optional[Tensor],
    out_slots: Optional[Tensor],
    seed: Optional[Tensor],
    *,
    cu_seqlens: Optional[Tensor] = None,
    ring: Optional[Ring] = None,
    positions: Optional[Tensor] = None,
    out: Optional[Tensor] = None,
) -> Tensor:
    """From (B, width) or (B, S, width) to the same with H * P, advancing `state` in place.

    The caller has switched autograd off.
    """
    given: list[Any] = [projected, *[x for x in mixer[:MIXER_TENSOR_COUNT] if x is not None]]
    y_shape = (*projected.shape[:-1], mixer.B_bias.shape[0] * mixer.headdim)
    y = projected.new_empty(*y_shape) if out is None else out
    targets = Targets(state, y, slots, out_slots, seed, cu_seqlens, ring, positions)
    # As in `step`, a call like one that has been checked is not checked again.
    is_plain = _is_plain(given, state, (slots, out_slots, seed, cu_seqlens, positions, out))
    may_repeat = is_plain and mixer.path in _KERNEL_PATHS and may_repeat_with(ring, positions, projected)
    if (
        may_repeat
        and kernels_serve(projected)
        and _repeat_layer_step(given, *step_settings(mixer), *targets.arguments())
    ):
        count_writes(state, out, ring)
        return y
    if cu_seqlens is not None:
        if projected.dim() != 3:
            raise ValueError(f"cu_seqlens: expected packed tokens (1, S, width), got {tuple(projected.shape)}")
        check_cu_seqlens(cu_seqlens, projected.shape[0], projected.device)
    elif projected.dim() == 3:
        check_range("projected", "a draft length S", projected.shape[1], 0, MAX_DRAFT)
    if out is not None:
        axes = "B, S, H * P" if projected.dim() == 3 else "B, H * P"
        check_tensor("out", out, (projected.dtype,), projected.device, (axes, y_shape))
        check_written("out", out)
    path, call = prepare("step", projected, mixer, None, cu_seqlens, state)
    check_step_targets(call, targets)
    path.step(call, given, targets)
    return y


def _is_plain(tensors: list[Tensor], state: Any, indices: tuple[Any, ...]) -> bool:
    if not is_plain_eager() or not isinstance(state, (tuple, list)) or len(state) != 4:
        return False
    return PLAIN_TENSORS.issuperset(map(type, (*tensors, *state))) and _PLAIN_OR_ABSENT.issuperset(map(type, indices))
