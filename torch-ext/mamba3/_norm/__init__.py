"""RMSNorm and LayerNorm, with the residual add of a block or the gate of Mamba-2 fused in."""

from .reference import layer_norm_reference, rms_norm_reference
from .rms_norm import layer_norm, rms_norm

__all__ = ["layer_norm", "layer_norm_reference", "rms_norm", "rms_norm_reference"]
