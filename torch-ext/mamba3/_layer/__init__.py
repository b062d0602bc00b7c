"""The Mamba-3 layer."""

# Stored pickles name these here.
from .module import Mamba3, NormWeight

__all__ = ["Mamba3", "NormWeight"]
