"""Cutting sequences into chunks on the device, so that no chunk holds tokens of two sequences.

Whatever crosses a boundary is dropped with `where`, never multiplied by zero: NaN times zero is NaN.
"""

from collections.abc import Iterator
from typing import NamedTuple, Optional

import torch
from torch import Tensor

from .._core.documents import keep_where, sequence_bounds, sequence_of
from .._core.internals import transforms_are_active
from .sizes import Sizes


class Chunks(NamedTuple):
    """C chunks of L places that hold the sequences. C may be an upper bound: spare chunks hold nothing."""

    token: Tensor  # (C, L): the token in each place
    is_token: Tensor  # (C, L)
    has_next: Tensor  # (C, L): the token is not the last of its sequence
    sequence: Tensor  # (C,)
    is_first: Tensor  # (C,): the chunk opens a sequence
    continues: Tensor  # (C,): the chunk follows another of its sequence
    is_last: Tensor  # (C,): the chunk ends a sequence

    def in_groups(self, size: int) -> Iterator["Chunks"]:
        return (Chunks(*parts) for parts in zip(*[part.split(size) for part in self]))


def cut_into_chunks(sizes: Sizes, cu_seqlens: Optional[Tensor], longest: int, may_shorten: bool) -> Optional[Chunks]:
    """Chunks of `longest` places or, for short sequences if that is allowed, fewer. None if they hold nothing."""
    bounds = sequence_bounds(sizes.batch, sizes.seqlen, cu_seqlens, sizes.device)
    starts, ends = bounds[:-1], bounds[1:]
    lengths = (ends - starts).clamp_min(0)
    tokens, sequences = sizes.batch * sizes.seqlen, sizes.sequences
    is_counted = cu_seqlens is not None and is_free_to_read(cu_seqlens)
    if is_counted:
        tokens, sequences = min(tokens, int(lengths.sum())), int(lengths.count_nonzero())
    if tokens == 0 or sequences == 0:
        return None

    # Every sequence is padded to whole chunks. Chunks no longer than the mean sequence keep that within twice S.
    length = min(longest, -(-tokens // sequences)) if may_shorten else longest
    chunk_bounds = torch.nn.functional.pad(((lengths + length - 1) // length).cumsum(0), (1, 0))
    if cu_seqlens is None:
        capacity = sizes.batch * -(-sizes.seqlen // length)
    else:
        capacity = min(tokens, (tokens + sequences * (length - 1)) // length)
        capacity = min(capacity, int(chunk_bounds[-1])) if is_counted else capacity

    chunk = torch.arange(capacity, device=sizes.device)
    sequence, in_use = sequence_of(chunk, chunk_bounds)
    ordinal = chunk - chunk_bounds[sequence]
    token = (starts[sequence] + ordinal * length)[:, None] + torch.arange(length, device=sizes.device)
    end = torch.where(in_use, ends[sequence], 0)[:, None]
    has_next = token + 1 < end
    return Chunks(
        token=token,
        is_token=token < end,
        has_next=has_next,
        sequence=sequence,
        is_first=in_use & (ordinal == 0),
        continues=in_use & (ordinal > 0),
        is_last=in_use & ~has_next[:, -1],
    )


def is_free_to_read(indices: Tensor) -> bool:
    """Whether the host has the values. On a card, reading them would wait for it, and could not be captured."""
    return type(indices) is Tensor and indices.device.type == "cpu" and not transforms_are_active()


def scan_chunks(value: Tensor, log_decay: Optional[Tensor], continues: Tensor) -> Tensor:
    """Solve out[c] = value[c] + exp(log_decay[c]) out[c - 1], starting afresh wherever `continues` is false.

    Neighbours are merged in pairs, so the work is linear and the depth logarithmic.
    """
    count = value.shape[0]
    if count < 2:
        return value

    def advance(previous: Tensor, at: slice) -> Tensor:
        carried = keep_where(continues[at], previous)
        return value[at] + (carried if log_decay is None else log_decay[at].exp() * carried)

    left, right, later_left = slice(0, count - 1, 2), slice(1, count, 2), slice(2, count, 2)
    pair_decay = None if log_decay is None else log_decay[right] + keep_where(continues[right], log_decay[left])
    at_right = scan_chunks(advance(value[left], right), pair_decay, continues[left] & continues[right])
    at_left = torch.cat([value[:1], advance(at_right[: (count - 1) // 2], later_left)])
    pairs = torch.stack([at_left[: count // 2], at_right], 1).flatten(0, 1)
    return pairs if count % 2 == 0 else torch.cat([pairs, at_left[-1:]])


def entering_chunks(leaving: Tensor, initial: Tensor, continues: Tensor) -> Tensor:
    """What each chunk starts from: what the one before left, or `initial` where it continues none."""
    return where_rows(continues, leaving.roll(1, 0), initial)


def where_rows(mask: Tensor, x: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(mask.view(-1, *(1,) * (x.dim() - 1)), x, otherwise)
