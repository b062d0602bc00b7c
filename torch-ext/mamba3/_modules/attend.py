"""Attention among the tokens of one call. q is (B, S, H, D), and k and v have a divisor of H heads."""

from typing import NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.device import kernels_serve
from .._core.documents import find_documents, keep_where, sequence_bounds, sequence_of
from .._core.internals import flash_attention_packed, never_compiled

_MAX_FLASH_HEAD = 128  # wider heads have no backward on some cards


class Tokens(NamedTuple):
    """Where each token stands, as (B, S) integers."""

    sequence: Tensor  # its row, or its sequence of `cu_seqlens`
    in_sequence: Tensor  # how many of the call's tokens come before it there
    in_document: Tensor
    is_inside: Tensor  # false outside the bounds of `cu_seqlens`
    bounds: Tensor  # (n + 1,), among the B * S tokens


def locate(x: Tensor, seq_idx: Optional[Tensor], cu_seqlens: Optional[Tensor]) -> Tokens:
    shape, device = (x.shape[0], x.shape[1]), x.device
    every, bounds = torch.arange(shape[0] * shape[1], device=device), sequence_bounds(*shape, cu_seqlens, device)
    sequence, is_inside = sequence_of(every, bounds)
    in_document = in_sequence = every - bounds[sequence]
    if seq_idx is not None:
        restarts = find_documents(seq_idx, bounds[:0] if cu_seqlens is None else cu_seqlens, shape, device).restarts
        numbers = (restarts.flatten() | (in_sequence == 0)).cumsum(0)
        in_document = every - torch.searchsorted(numbers, numbers)
    return Tokens(sequence.view(shape), in_sequence.view(shape), in_document.view(shape), is_inside.view(shape), bounds)


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: Optional[float]) -> Tensor:
    """Within each row."""
    groups = q.shape[2] // k.shape[2]
    if groups > 1 and not _flash_serves(q):  # the kernel for float32 takes no groups, and the fallback is quadratic
        k, v, groups = k.repeat_interleave(groups, 2), v.repeat_interleave(groups, 2), 1
    q, k, v = [x.transpose(1, 2) for x in (q, k, v)]
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=groups > 1).transpose(1, 2)


@never_compiled
def attend_within_documents(
    q: Tensor, k: Tensor, v: Tensor, tokens: Tokens, has_seq_idx: bool, causal: bool, scale: Optional[float]
) -> Tensor:
    """At the cost of the documents alone, with no mask. Tokens outside the bounds get zeros.

    The host waits for the bounds unless they are those of `cu_seqlens` and FlashAttention serves.
    """
    shape, bounds, is_inside = q.shape, tokens.bounds, tokens.is_inside.flatten()
    q, k, v = [x.flatten(0, 1) for x in (q, k, v)]
    longest = shape[1]
    if has_seq_idx:
        starts = ((tokens.in_document.flatten() == 0) & is_inside).nonzero()[:, 0]
        bounds = torch.cat([starts, bounds[-1:]])
        longest = int(tokens.in_document.masked_fill(~tokens.is_inside, 0).max()) + 1
    if _flash_serves(q) and len(bounds) > 1:
        # The kernels write neither the outputs nor the gradients of other tokens, and take a length of 1 for decoding.
        q, k, v = [keep_where(is_inside, x) for x in (q, k, v)]
        y = flash_attention_packed(q, k, v, bounds.int(), max(longest, 2), causal, scale)
        return keep_where(is_inside, y).reshape(shape)

    edges = [0, *bounds.tolist(), len(q)]
    lengths = [end - begin for begin, end in zip(edges, edges[1:])]
    before, *documents, after = zip(*[x[None].split(lengths, 1) for x in (q, k, v)])
    outputs = [attend(q, k, v, causal, scale) for q, k, v in documents if q.shape[1] > 0]
    return keep_where(is_inside, torch.cat([before[0], *outputs, after[0]], 1)[0]).reshape(shape)


def _flash_serves(q: Tensor) -> bool:
    fits = q.dtype in (torch.bfloat16, torch.float16) and q.shape[-1] % 8 == 0 and q.shape[-1] <= _MAX_FLASH_HEAD
    return fits and kernels_serve(q)
