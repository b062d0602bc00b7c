"""The depthwise causal convolution in front of the Mamba-1 and Mamba-2 scans."""

from .reference import causal_conv1d_reference
from .sequences import causal_conv1d_fn
from .update import causal_conv1d_update

__all__ = ["causal_conv1d_fn", "causal_conv1d_reference", "causal_conv1d_update"]
