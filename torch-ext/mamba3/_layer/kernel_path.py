"""The layer on the `hopper` and `portable` paths: one operator from `in_proj`'s output to `out_proj`'s input."""

from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._scan.call import Call, pack
from .._scan.kernel_path import AS_PLANNED, KernelPath
from .mixer import Mixer, sizes_of

B_BIAS_INDEX = 1 + Mixer._fields.index("B_bias")  # the projection comes first


class LayerOptions(NamedTuple):
    mixer: Mixer
    starts: Optional[Tensor]  # (B, S) booleans: tokens that forget everything before them


def _settings(call: Call) -> tuple[Any, ...]:
    mixer, starts = call.options
    sizes = mixer.headdim, mixer.ngroups, mixer.num_angles
    numbers = mixer.B_eps, mixer.C_eps, mixer.norm_eps, mixer.A_floor
    return starts, call.cu_seqlens, call.path, call.tf32, *sizes, *numbers, mixer.A_activation == "softplus"


def recorded_arguments(call: Call) -> tuple[Any, ...]:
    """Of `layer_forward`, for a call without states that a backward will follow."""
    return *pack(call.inputs), *_settings(call), False, call.batch_invariant, AS_PLANNED


def step_settings(mixer: Mixer) -> tuple[Any, ...]:
    sizes = mixer.headdim, mixer.ngroups, mixer.num_angles
    switches = mixer.mimo_x is not None, mixer.norm_weight is not None, mixer.A_activation == "softplus"
    return *sizes, *switches, mixer.B_eps, mixer.C_eps, mixer.norm_eps, mixer.A_floor


def _describe(tensors: list[Tensor], present: int, *settings: Any) -> Any:
    _, cu_seqlens, path, _, headdim, _, num_angles, *_ = settings
    sizes = sizes_of(tensors[0], tensors[B_BIAS_INDEX], headdim, num_angles, cu_seqlens)
    return sizes, cu_seqlens, path, (sizes.batch, sizes.seqlen, sizes.nheads, headdim)


LAYER_KERNELS = KernelPath(
    ops.layer_forward.default,
    ops.layer_backward.default,
    ops.layer_prefill.default,
    ops.layer_step.default,
    describe=_describe,
    settings=_settings,
    step_settings=lambda call: step_settings(call.options.mixer),
)


torch.library.register_fake(add_op_namespace_prefix("layer_step"), lambda *call: None)
