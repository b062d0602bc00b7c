"""From `in_proj`'s output to a `Call`. On the kernels the activations are fused in; in PyTorch they run here."""

from collections.abc import Hashable
from typing import Any, Optional

import torch
from torch import Tensor

from .._core.device import allows_tf32
from .._core.internals import is_plain_eager
from .._scan.call import Call, make_call
from .._scan.decode import MAX_OUTLINES
from .._scan.inputs import check_inputs
from .._scan.paths import Path, path_of
from .kernel_path import LAYER_KERNELS, LayerOptions
from .mixer import MIXER_TENSOR_COUNT, Mixer, check_mixer, scan_arguments, sizes_of

# Training repeats a few calls in every layer and step. These have been checked and planned, and hold no tensor.
_checked: dict[Hashable, Call] = {}
_FIRST_SETTING = Call._fields.index("chunk_size")


def prepare(
    op: str, projected: Tensor, mixer: Mixer, starts: Optional[Tensor], cu_seqlens: Optional[Tensor], state: Any
) -> tuple[Path, Call]:
    """`projected` is (B, S, width), or (B, width) for one token. `cu_seqlens` has been checked."""
    inputs: Any = (projected, *mixer[:MIXER_TENSOR_COUNT])
    options, signature = LayerOptions(mixer, starts), None
    if op == "forward" and state is None and is_plain_eager():
        layouts = [None if x is None else (x.shape, x.dtype, x.device) for x in (*inputs, cu_seqlens)]
        signature = (*layouts, *mixer[MIXER_TENSOR_COUNT:], projected.dtype == torch.float32 and allows_tf32())
    if signature is not None and (known := _checked.get(signature)) is not None:
        settings: Any = known[_FIRST_SETTING:]
        call = Call(inputs, options, known.sizes, cu_seqlens, None, *settings)
    else:
        check_mixer(projected, mixer)
        sizes = sizes_of(projected, mixer.B_bias, mixer.headdim, mixer.num_angles, cu_seqlens)
        path = None if op == "step" and mixer.path == "hopper" else mixer.path  # which has no step of its own
        call = make_call(
            op,
            inputs,
            options,
            sizes,
            cu_seqlens,
            state,
            mixer.chunk_size,
            path,
            mixer.batch_invariant and op != "step",
        )
        if signature is not None:
            if len(_checked) >= MAX_OUTLINES:
                _checked.clear()
            _checked[signature] = call._replace(inputs=None, options=None, cu_seqlens=None)
    if call.path == "torch":
        tokens = projected.unsqueeze(1) if projected.dim() == 2 else projected
        scan_inputs, scan_options, _ = check_inputs(op, *scan_arguments(tokens, mixer, starts))
        call = call._replace(inputs=scan_inputs, options=scan_options)
    return path_of(call, LAYER_KERNELS), call
