"""Stochastic rounding to 16 bits. Rounded to nearest, a slowly decaying state would never decay at all."""

from typing import Optional, Union

import torch
from torch import Tensor

from .._core.checks import INDEX_DTYPES, check_tensor
from .sizes import Sizes

LOW_32_BITS = 0xFFFFFFFF
# Odd, and small enough for a product with 32 bits to fit in int64.
MULTIPLIER = 0x45D9F3B


def _scramble(x: Tensor) -> Tensor:
    """A 32-bit hash of int64 values."""
    x = (x ^ (x >> 32)) & LOW_32_BITS
    for _ in range(2):
        x = ((x ^ (x >> 16)) * MULTIPLIER) & LOW_32_BITS
    return x ^ (x >> 16)


def check_seed(seed: Optional[Tensor], sizes: Sizes) -> None:
    """A seed for each sequence has two axes, so that one sequence's is not taken for the seed of a call."""
    if seed is not None:
        check_tensor("seed", seed, INDEX_DTYPES, sizes.device, ("", ()), ("1,", (1,)), ("n, 1", (sizes.sequences, 1)))


def round_stochastically(
    rows: Tensor, dtype: torch.dtype, seed: Tensor, slots: Tensor, token: Union[Tensor, int]
) -> Tensor:
    """Round each value to one of its two neighbours in `dtype`, so that the mean is exact.

    The noise depends on the seed and the position within the row, and not on the order of the batch. States that share
    a seed are told apart by their slots under the call's seed, and by their tokens under a sequence's.
    """
    row_key = _scramble(_scramble(seed.long().flatten()) + (token if seed.dim() == 2 else slots.long()))
    position = torch.arange(rows[0].numel(), device=rows.device)
    noise = _scramble(row_key[:, None] ^ _scramble(position)).reshape(rows.shape)
    uniform = (noise >> 8).to(rows.dtype) / (1 << 24)

    nearest = rows.to(dtype)
    # Floats of one sign are ordered as their bit patterns are.
    direction = torch.where(rows.abs() >= nearest.abs(), 1, -1).to(torch.int16)
    other = (nearest.view(torch.int16) + direction).view(dtype)
    chance_of_other = (rows - nearest) / (other.to(rows.dtype) - nearest)
    return torch.where(uniform < chance_of_other, other, nearest)
