"""The Mamba-3 scan: whole sequences, prompts and decode steps, on the kernels and in PyTorch."""

# Stored pickles name these here.
from .api import Gradients, backward, forward

__all__ = ["Gradients", "backward", "forward"]
