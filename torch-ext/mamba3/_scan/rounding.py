"""Stochastic rounding to 16 bits. Rounded to nearest, a slowly decaying state would never decay at all."""

import torch
from torch import Tensor

LOW_32_BITS = 0xFFFFFFFF
# Odd, and small enough for a product with 32 bits to fit in int64.
MULTIPLIER = 0x45D9F3B


def _scramble(x: Tensor) -> Tensor:
    """A 32-bit hash of int64 values."""
    x = (x ^ (x >> 32)) & LOW_32_BITS
    for _ in range(2):
        x = ((x ^ (x >> 16)) * MULTIPLIER) & LOW_32_BITS
    return x ^ (x >> 16)


def round_stochastically(rows: Tensor, dtype: torch.dtype, seed: Tensor, slots: Tensor) -> Tensor:
    """Round each value to one of its two neighbours in `dtype`, so that the mean is exact.

    The noise depends on the seed, the slot and the position within the row, and not on the order of the batch.
    """
    row_key = _scramble(_scramble(seed.long().reshape(())) + slots.long())
    position = torch.arange(rows[0].numel(), device=rows.device)
    noise = _scramble(row_key[:, None] ^ _scramble(position)).reshape(rows.shape)
    uniform = (noise >> 8).to(rows.dtype) / (1 << 24)

    nearest = rows.to(dtype)
    # Floats of one sign are ordered as their bit patterns are.
    direction = torch.where(rows.abs() >= nearest.abs(), 1, -1).to(torch.int16)
    other = (nearest.view(torch.int16) + direction).view(dtype)
    chance_of_other = (rows - nearest) / (other.to(rows.dtype) - nearest)
    return torch.where(uniform < chance_of_other, other, nearest)
