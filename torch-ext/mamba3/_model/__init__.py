"""The language model."""

# Stored pickles name these here.
from .lm import Mamba3LM, Scores

__all__ = ["Mamba3LM", "Scores"]
