"""Precompiled kernels for Mamba-3."""

from . import layers
from ._combined import mamba_inner_fn, mamba_split_conv1d_scan_combined
from ._context.scan import context_parallel
from ._conv import causal_conv1d_fn, causal_conv1d_reference, causal_conv1d_update
from ._core.caches import InferenceParams
from ._layer.mixed_batch import Decodes, Prompts
from ._layer.module import Mamba3, set_batch_invariant
from ._layer.parallel import set_context_group
from ._layer.standalone import Mamba3Mixer
from ._layer.tensor_parallel import gather_heads, shard_heads, sharded_gradient_norm
from ._loss import linear_cross_entropy
from ._mamba2 import mamba_chunk_scan_combined, mamba_chunk_scan_reference
from ._mamba_ssm.alias import alias_mamba_ssm
from ._mamba_ssm.norms import layer_norm_fn, rms_norm_fn
from ._mix_streams import mix_streams, mix_streams_reference
from ._model.config import MambaConfig
from ._model.lm import Mamba3LM
from ._model.official import MambaLMHeadModel
from ._modules.block import Block, GatedMLP
from ._modules.mamba1 import Mamba
from ._modules.mamba2 import Mamba2
from ._modules.mha import MHA
from ._norm import layer_norm, layer_norm_reference, rms_norm, rms_norm_reference
from ._norm.modules import LayerNormGated, RMSNorm, RMSNormGated
from ._scan.api import Gradients, backward, forward, prefill
from ._scan.decode import step
from ._scan.flush import flush
from ._scan.official import mamba3_mimo, mamba3_siso_combined
from ._scan.phase import cumulative_angles
from ._scan.plan import Plan, dispatch
from ._scan.reference import reference
from ._scan.ring import Ring, allocate_ring
from ._selective import (
    selective_scan_fn,
    selective_scan_reference,
    selective_state_update,
    selective_state_update_reference,
)
from ._state import State, allocate_state
from ._swiglu import swiglu

# These register what the modules above have defined.
from . import _flops, _old_names  # isort: skip  # noqa: F401

__version__ = "1.0.0"

__all__ = [
    "MHA",
    "Block",
    "Decodes",
    "GatedMLP",
    "Gradients",
    "InferenceParams",
    "LayerNormGated",
    "Mamba",
    "Mamba2",
    "Mamba3",
    "Mamba3LM",
    "Mamba3Mixer",
    "MambaConfig",
    "MambaLMHeadModel",
    "Plan",
    "Prompts",
    "RMSNorm",
    "RMSNormGated",
    "Ring",
    "State",
    "alias_mamba_ssm",
    "allocate_ring",
    "allocate_state",
    "backward",
    "causal_conv1d_fn",
    "causal_conv1d_reference",
    "causal_conv1d_update",
    "context_parallel",
    "cumulative_angles",
    "dispatch",
    "flush",
    "forward",
    "gather_heads",
    "layer_norm",
    "layer_norm_fn",
    "layer_norm_reference",
    "layers",
    "linear_cross_entropy",
    "mamba3_mimo",
    "mamba3_siso_combined",
    "mamba_chunk_scan_combined",
    "mamba_chunk_scan_reference",
    "mamba_inner_fn",
    "mamba_split_conv1d_scan_combined",
    "mix_streams",
    "mix_streams_reference",
    "prefill",
    "reference",
    "rms_norm",
    "rms_norm_fn",
    "rms_norm_reference",
    "selective_scan_fn",
    "selective_scan_reference",
    "selective_state_update",
    "selective_state_update_reference",
    "set_batch_invariant",
    "set_context_group",
    "shard_heads",
    "sharded_gradient_norm",
    "step",
    "swiglu",
]
