"""A language model's head and its loss together, without ever holding all the logits."""

from .api import linear_cross_entropy

__all__ = ["linear_cross_entropy"]
