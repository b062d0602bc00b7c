"""Where the scan in PyTorch starts afresh, and where the states of packed sequences enter and leave it."""

from typing import Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.documents import keep_where, sequence_bounds, sequence_of, take_rows


class Documents:
    """Masks have the tokens first, and broadcast against a tile's states."""

    def __init__(self, u: Tensor, seq_idx: Optional[Tensor], cu_seqlens: Optional[Tensor]) -> None:
        batch, _, length = u.shape
        starts = torch.zeros(length, batch, dtype=torch.bool, device=u.device)
        if seq_idx is not None:
            starts[1:] = (seq_idx[:, 1:] != seq_idx[:, :-1]).mT
        self.is_packed = cu_seqlens is not None
        if cu_seqlens is not None:
            positions, bounds = torch.arange(length, device=u.device), sequence_bounds(1, length, cu_seqlens, u.device)
            self.sequence, self.is_inside = sequence_of(positions, bounds)
            self.opens = self.is_inside & (positions == bounds[self.sequence])
            self.closes = self.is_inside & (positions + 1 == bounds[self.sequence + 1])
            self.count = bounds.shape[0] - 1
            starts |= (self.opens | ~self.is_inside)[:, None]
        self.starts = starts[:, :, None, None, None]

    def inside(self, x: Tensor) -> Tensor:
        return keep_where(self.is_inside, x) if self.is_packed else x

    def at_tokens(self, rows: Optional[Tensor], tile: slice, mask: Tensor, like: Tensor) -> Tensor:
        """Each sequence's row at its token in `opens` or `closes`, and zeros at the others."""
        if rows is None:
            return torch.zeros_like(like)
        return take_rows(rows, self.sequence[tile], mask[tile]).to(like.dtype).reshape(like.shape)

    def rows_from(self, empty_ones: Optional[Tensor], like: Tensor) -> Tensor:
        """A row for each sequence, which an empty one keeps, and a spare row because a scatter cannot skip any."""
        rows = like.new_zeros(self.count, *like.shape[1:]) if empty_ones is None else empty_ones.to(like.dtype)
        return F.pad(rows.reshape(self.count, *like.shape[1:]), (0, 0, 0, 0, 0, 0, 0, 1))

    def to_rows(self, rows: Tensor, tile: slice, mask: Tensor, values: Tensor) -> None:
        """The other way from `at_tokens`."""
        rows[torch.where(mask[tile], self.sequence[tile], self.count)] = values[:, 0]
