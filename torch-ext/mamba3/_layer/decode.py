"""Decoding, from `in_proj`'s output to `out_proj`'s input. On the step kernel, that is one launch."""

from typing import Any, Optional

from torch import Tensor

from .._core.device import kernels_serve
from .._core.internals import bump_versions, is_plain_eager
from .._core.operators import unrecorded
from .._ops import ops
from .._scan.call import Targets
from .._scan.decode import PLAIN_TENSORS, check_step_indices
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
) -> Tensor:
    """From (B, width) or (B, S, width) to the same with H * P, advancing `state` in place.

    The caller has switched autograd off.
    """
    given: list[Any] = [projected, *[x for x in mixer[:MIXER_TENSOR_COUNT] if x is not None]]
    y = projected.new_empty(*projected.shape[:-1], mixer.B_bias.shape[0] * mixer.headdim)
    # As in `step`, a call like one that has been checked is not checked again.
    may_repeat = mixer.path in _KERNEL_PATHS and _is_plain(given, state, (slots, out_slots, seed)) and kernels_serve(y)
    if may_repeat and _repeat_layer_step(given, *step_settings(mixer), *state, y, slots, out_slots, seed):
        bump_versions(state)
        return y
    path, call = prepare("step", projected, mixer, None, None, state)
    check_step_indices(call, slots, out_slots, seed)
    path.step(call, given, Targets(state, y, slots, out_slots, seed))
    return y


def _is_plain(tensors: list[Tensor], state: Any, indices: tuple[Any, ...]) -> bool:
    if not is_plain_eager() or not isinstance(state, (tuple, list)) or len(state) != 4:
        return False
    return PLAIN_TENSORS.issuperset(map(type, (*tensors, *state))) and _PLAIN_OR_ABSENT.issuperset(map(type, indices))
