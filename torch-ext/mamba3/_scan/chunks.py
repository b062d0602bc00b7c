"""Cutting sequences into chunks on the device, so that no chunk holds tokens of two sequences.

Whatever crosses a boundary is dropped with `where`, never multiplied by zero: NaN times zero is NaN.
"""

from typing import NamedTuple, Optional

import torch
from torch import Tensor

from .._core.documents import keep_where, sequence_bounds, sequence_of


class Chunks(NamedTuple):
    """C chunks of L places that hold the T tokens of n sequences. C is an upper bound; spare chunks hold nothing."""

    token: Tensor  # (C, L): the token in each place
    is_token: Tensor  # (C, L)
    has_next: Tensor  # (C, L): the token is not the last of its sequence
    sequence: Tensor  # (C,)
    is_first: Tensor  # (C,): the chunk opens a sequence
    continues: Tensor  # (C,): the chunk follows another of its sequence
    place: Tensor  # (T,): where each token is among the C * L places
    is_placed: Tensor  # (T,): the token belongs to a sequence
    last_place: Tensor  # (n,)
    is_empty: Tensor  # (n,)


def cut_into_chunks(batch: int, seqlen: int, cu_seqlens: Optional[Tensor], length: int, device: torch.device) -> Chunks:
    """Needs at least one token and one sequence."""
    bounds = sequence_bounds(batch, seqlen, cu_seqlens, device)
    starts, ends = bounds[:-1], bounds[1:]
    sizes = (ends - starts).clamp_min(0)
    if cu_seqlens is None:
        capacity = batch * -(-seqlen // length)
    else:
        capacity = min(seqlen, (seqlen + sizes.shape[0] * (length - 1)) // length)
    chunk_bounds = torch.nn.functional.pad(((sizes + length - 1) // length).cumsum(0), (1, 0))

    chunk = torch.arange(capacity, device=device)
    sequence, in_use = sequence_of(chunk, chunk_bounds)
    ordinal = chunk - chunk_bounds[sequence]
    token = (starts[sequence] + ordinal * length)[:, None] + torch.arange(length, device=device)
    end = torch.where(in_use, ends[sequence], 0)[:, None]

    every_token = torch.arange(batch * seqlen, device=device)
    owner, is_placed = sequence_of(every_token, bounds)
    first_place = chunk_bounds[:-1] * length
    return Chunks(
        token=token,
        is_token=token < end,
        has_next=token + 1 < end,
        sequence=sequence,
        is_first=in_use & (ordinal == 0),
        continues=in_use & (ordinal > 0),
        place=first_place[owner] + every_token - starts[owner],
        is_placed=is_placed,
        last_place=first_place + sizes - 1,
        is_empty=sizes == 0,
    )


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
    """What each chunk starts from: what the one before left, or `initial`, which is zero unless it opens a sequence."""
    return initial + keep_where(continues, leaving.roll(1, 0))
