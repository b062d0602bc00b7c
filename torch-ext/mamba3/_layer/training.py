"""The layer with its two projections as one node of autograd's graph, for a call that carries no state."""

from typing import Any, Optional

import torch
from torch import Tensor

from .._core import projections
from .._core.checks import is_plain_linear
from .._core.device import autocast_dtype
from .._ops import ops
from .._scan.call import Call, pack
from .._scan.kernel_path import AS_PLANNED
from .kernel_path import _settings
from .mixer import ROW_ALIGNMENT, widths_of


def begin(layer: Any, u: Tensor) -> Optional[projections.Projections]:
    if not torch.is_grad_enabled() or getattr(layer, "path", None) == "torch":
        return None
    if getattr(layer, "scan_dtype", None) is not None and (autocast_dtype(u.device) or u.dtype) == torch.float32:
        return None
    linear, width = layer.in_proj, sum(widths_of(layer))
    padding = -width % ROW_ALIGNMENT
    if padding and not (is_plain_linear(linear) and linear.weight.shape[0] == width):
        return None  # the padding would hide a wrong width from the checks
    return projections.begin(u, linear, layer.out_proj, padding)


def finish(started: projections.Projections, call: Call) -> Tensor:
    tensors, present = pack(call.inputs)
    arguments = tensors, present, *_settings(call), False, call.batch_invariant, AS_PLANNED
    return projections.finish(started, ops.layer_forward.default, arguments, tensors)
