"""Attention's cache. A row's tokens lie in the order in which they came, whatever their documents."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.caches import rows_in_use
from .._core.checks import INDEX_DTYPES, check_tensor
from .._core.documents import keep_where, put_rows, take_rows
from .._core.internals import assert_on_device
from .attend import Tokens


class KeyValueCache(tuple):
    """The official pair of `kv_cache` and `conv_state`, with what `seqlen_offset` cannot say about its rows."""

    lengths: Optional[Tensor] = None  # (rows,): the tokens of each, once a call has packed them
    firsts: Optional[Tensor] = None  # (rows,): where its present document begins, once there may be several


def holds_keys(cache: Sequence[Any]) -> bool:
    return len(cache) == 2 and cache[0].dim() == 5


class Rows(NamedTuple):
    """The part of a cache that one call uses, and how full it is before the call."""

    key_values: Tensor  # (n, capacity, 2, heads, D)
    conv_state: Optional[Tensor]
    filled: Tensor  # (n,)
    lengths: Optional[Tensor]
    firsts: Optional[Tensor]
    offset: Optional[int]  # `filled`, if it is one number that the host knows

    def positions(self, seqlen: int, tokens: Optional[Tokens]) -> Tensor:
        """Of the call's tokens in their documents, of which a sequence's first may have begun in the cache."""
        cached = self.filled if self.firsts is None else self.filled - self.firsts
        if tokens is None:
            return cached[:, None] + torch.arange(seqlen, device=cached.device)
        return tokens.in_document + cached[tokens.sequence] * (tokens.in_document == tokens.in_sequence)


def open_rows(inference_params: Any, key: Any, sequences: int, is_packed: bool, has_documents: bool) -> Rows:
    """A row's length is `lengths_per_sample`, or else the cache's own count, or else `seqlen_offset`."""
    caches, offset = inference_params.key_value_memory_dict, inference_params.seqlen_offset
    cache, given = caches[key], getattr(inference_params, "lengths_per_sample", None)
    if not isinstance(cache, KeyValueCache):
        cache = caches[key] = KeyValueCache(cache)
    rows, device = cache[0].shape[0], cache[0].device
    if offset == 0 and rows == sequences and not is_packed:
        cache.lengths = None
    if is_packed and given is None and cache.lengths is None:
        cache.lengths = torch.full((rows,), offset, device=device)
    if has_documents and cache.firsts is None:
        cache.firsts = torch.zeros(rows, dtype=torch.int64, device=device)
    if given is not None:
        check_tensor("lengths_per_sample", given, INDEX_DTYPES, device)
        given = rows_in_use([given], inference_params, sequences)[0].long()
    parts = *cache, cache.lengths, cache.firsts
    key_values, conv_state, lengths, firsts = rows_in_use(parts, inference_params, sequences)

    if offset == 0:
        # The keys too, because a mask does not stop a NaN that an earlier sequence left.
        for part in (key_values, lengths, firsts):
            if part is not None:
                part.zero_()
    counted = None if offset == 0 else lengths if given is None else given
    filled = torch.full((sequences,), offset, device=device) if counted is None else counted.clone()
    if firsts is not None:  # the caller may have gone back
        firsts.clamp_(max=filled)
    return Rows(key_values, conv_state, filled, lengths, firsts, offset if counted is None else None)


def forget_documents(inference_params: Any, key: Any, is_new: Tensor) -> None:
    """Hide what these rows hold from the tokens to come."""
    rows = open_rows(inference_params, key, is_new.shape[0], False, True)
    assert rows.firsts is not None
    rows.firsts.copy_(torch.where(is_new, rows.filled, rows.firsts))
    if rows.conv_state is not None:
        rows.conv_state.masked_fill_(is_new[:, None, None], 0)


def append(rows: Rows, k: Tensor, v: Tensor, positions: Tensor, tokens: Optional[Tokens], is_packed: bool) -> None:
    cache, new = rows.key_values, torch.stack([k, v], 2).detach().to(rows.key_values.dtype)
    capacity, seqlen = cache.shape[1], k.shape[1]
    if cache.shape[2:] != new.shape[2:]:
        raise ValueError(f"inference_params: expected a kv_cache of (B, S, *{tuple(new.shape[2:])}), got {cache.shape}")
    counts = seqlen if tokens is None else tokens.bounds.diff()
    too_long = (
        f"inference_params: the cache for attention holds {capacity} tokens; allocate it with a larger max_seqlen"
    )
    if rows.offset is not None and not is_packed:
        if rows.offset + seqlen > capacity:
            raise ValueError(too_long)
        cache[:, rows.offset : rows.offset + seqlen] = new
    elif tokens is None:
        assert_on_device((rows.filled <= capacity - seqlen).all(), too_long)
        slots = rows.filled[:, None] + torch.arange(seqlen, device=k.device)
        cache.scatter_(1, slots[:, :, None, None, None].expand(new.shape), new)
    else:
        assert_on_device((rows.filled + counts <= capacity).all(), too_long)
        slots = tokens.sequence * capacity + rows.filled[tokens.sequence] + tokens.in_sequence
        put_rows([cache.view(-1, *cache.shape[2:])], slots.flatten(), tokens.is_inside.flatten(), [new.flatten(0, 1)])

    if rows.lengths is not None:
        rows.lengths.copy_(rows.filled + counts)
    if rows.firsts is not None and tokens is not None:
        has_tokens = tokens.bounds.diff() > 0
        last = take_rows(positions.flatten(), tokens.bounds[1:] - 1, has_tokens)
        rows.firsts.copy_(torch.where(has_tokens, rows.filled + counts - 1 - last, rows.firsts))


def attend_to_cache(
    q: Tensor, rows: Rows, positions: Tensor, tokens: Optional[Tokens], is_packed: bool, causal: bool, scale: Any
) -> Tensor:
    """After `append`. With `cu_seqlens` the host waits for the longest length, and pads the queries to it."""
    shape, cache = q.shape, rows.key_values
    counts: Any = shape[1]
    if is_packed:
        assert tokens is not None
        counts = tokens.bounds.diff()[:, None]
        places = tokens.bounds[:-1, None] + torch.arange(max(int(counts.max()), 1), device=q.device)
        is_real = places < tokens.bounds[1:, None]
        q, positions = take_rows(q[0], places, is_real), take_rows(positions[0], places, is_real)
    if rows.offset is not None:
        cache = cache[:, : rows.offset + q.shape[1]]

    (count, seqlen, nheads, headdim), groups, mask = q.shape, q.shape[2] // cache.shape[3], None
    if rows.offset is None or rows.firsts is not None or is_packed or seqlen > 1:
        own = (rows.filled[:, None] + torch.arange(seqlen, device=q.device)).clamp_max(cache.shape[1] - 1)
        first, last = own - positions, own
        if not causal:
            last = torch.searchsorted(first, first, right=True) - 1 + rows.filled[:, None]
            last = last.minimum(rows.filled[:, None] + counts - 1).maximum(own)
        slots = torch.arange(cache.shape[1], device=q.device)
        mask = ((slots >= first[:, :, None]) & (slots <= last[:, :, None]))[:, None]
        mask = mask if seqlen == 1 else mask.repeat_interleave(groups, 2)
    # The heads of a group stand as further queries, so that their keys are read once.
    folded = q.view(count, seqlen, -1, groups, headdim).transpose(1, 2).flatten(2, 3)
    k, v = [x.transpose(1, 2).to(q.dtype) for x in cache.unbind(2)]
    y = F.scaled_dot_product_attention(folded, k, v, mask, scale=scale)
    y = y.unflatten(2, (seqlen, groups)).transpose(1, 2).reshape(count, seqlen, nheads, headdim)
    if not is_packed or tokens is None:
        return y
    return keep_where(tokens.is_inside, y[tokens.sequence, tokens.in_sequence.clamp(0, seqlen - 1)]).view(shape)
