"""The rotary embedding of attention's queries and keys."""

import torch
from torch import Tensor, nn

from .._core.checks import arithmetic_dtype


class RotaryEmbedding(nn.Module):
    """Turns pairs of a head's first `dim` channels: neighbours if `interleaved`, and otherwise dim / 2 apart.

    It keeps no table, which casting the model would round.
    """

    def __init__(self, dim: int, base: float, interleaved: bool) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved = dim, base, interleaved

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        """x is (B, S, heads, D), and `positions` (B, S) or (1, S)."""
        real, axis = arithmetic_dtype(x.dtype), -1 if self.interleaved else -2
        frequencies = torch.logspace(0, 2 / self.dim - 1, self.dim // 2, self.base, device=x.device, dtype=real)
        angles = positions.to(real)[:, :, None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        turning, rest = x.split([self.dim, x.shape[3] - self.dim], 3)
        first, second = turning.unflatten(3, (-1, 2) if self.interleaved else (2, -1)).unbind(axis)
        pairs = torch.addcmul(first * cos, second, -sin), torch.addcmul(second * cos, first, sin)
        turned = torch.stack([part.to(x.dtype) for part in pairs], axis).flatten(3)
        return turned if rest.shape[3] == 0 else torch.cat([turned, rest], 3)

    def extra_repr(self) -> str:
        return f"{self.dim}, base={self.base}, interleaved={self.interleaved}"
