"""From `in_proj`'s output to a `Call`. On the kernels the activations are fused in; in PyTorch they run here."""

from typing import Any, Optional

from torch import Tensor

from .._scan.call import Call, make_call
from .._scan.inputs import check_inputs
from .._scan.paths import Path, path_of
from .kernel_path import LAYER_KERNELS, LayerOptions
from .mixer import MIXER_TENSOR_COUNT, Mixer, check_mixer, scan_arguments, sizes_of


def prepare(
    op: str, projected: Tensor, mixer: Mixer, starts: Optional[Tensor], cu_seqlens: Optional[Tensor], state: Any
) -> tuple[Path, Call]:
    """`projected` is (B, S, width), or (B, width) for one token. `cu_seqlens` has been checked."""
    check_mixer(projected, mixer)
    sizes = sizes_of(projected, mixer.B_bias, mixer.headdim, mixer.num_angles, cu_seqlens)
    inputs: Any = (projected, *mixer[:MIXER_TENSOR_COUNT])
    options = LayerOptions(mixer, starts)
    path = None if op == "step" and mixer.path == "hopper" else mixer.path  # which has no step of its own
    call = make_call(op, inputs, options, sizes, cu_seqlens, state, mixer.chunk_size, path)
    if call.path == "torch":
        tokens = projected.unsqueeze(1) if projected.dim() == 2 else projected
        scan_inputs, scan_options, _ = check_inputs(op, *scan_arguments(tokens, mixer, starts))
        call = call._replace(inputs=scan_inputs, options=scan_options)
    return path_of(call, LAYER_KERNELS), call
