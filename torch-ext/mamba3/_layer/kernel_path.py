"""The layer on the `hopper` and `portable` paths: one operator from `in_proj`'s output to `out_proj`'s input."""

from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._scan.call import Call
from .._scan.kernel_path import KernelPath, fake_gradients, fake_prefill
from .._scan.sizes import zero_state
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


def step_settings(mixer: Mixer) -> tuple[Any, ...]:
    sizes = mixer.headdim, mixer.ngroups, mixer.num_angles
    switches = mixer.mimo_x is not None, mixer.norm_weight is not None, mixer.A_activation == "softplus"
    return *sizes, *switches, mixer.B_eps, mixer.C_eps, mixer.norm_eps, mixer.A_floor


LAYER_KERNELS = KernelPath(
    ops.layer_forward.default,
    ops.layer_backward.default,
    ops.layer_prefill.default,
    ops.layer_step.default,
    settings=_settings,
    step_settings=lambda call: step_settings(call.options.mixer),
)


@torch.library.register_fake(add_op_namespace_prefix("layer_forward"))
def _forward_fake(tensors: list[Tensor], present: int, *rest: Any) -> list[Tensor]:
    _, cu_seqlens, _, _, headdim, _, num_angles, *_, return_state = rest
    sizes = sizes_of(tensors[0], tensors[B_BIAS_INDEX], headdim, num_angles, cu_seqlens)
    y = tensors[0].new_empty(sizes.batch, sizes.seqlen, sizes.nheads, headdim)
    return [y, *zero_state(sizes)] if return_state else [y]


torch.library.register_fake(add_op_namespace_prefix("layer_prefill"), fake_prefill(ops.layer_forward, _forward_fake))
torch.library.register_fake(add_op_namespace_prefix("layer_backward"), fake_gradients)
torch.library.register_fake(add_op_namespace_prefix("layer_step"), lambda *call: None)
