"""From the ways in which callers mark packed documents to the layers' `seq_idx` and `cu_seqlens`.

The host reads no tensor.
"""

from typing import Any, Optional

import torch
import torch.distributed as dist
from torch import Tensor

from .._core.caches import rows_in_use
from .._core.checks import INDEX_DTYPES, check_dtype, check_is_tensor
from .._modules import key_values

# Attention needs these beside `cu_seq_lens_q`. They tell a scan nothing more.
_IMPLIED_BY_BOUNDS = ("cu_seq_lens_k", "max_length_q", "max_length_k")


def layer_keywords(given: dict[str, Any]) -> dict[str, Any]:
    """The model's other keywords, with those of transformers put in the layers' terms."""
    keywords = dict(given)
    bounds = keywords.pop("cu_seq_lens_q", None)
    if bounds is not None:
        if keywords.get("cu_seqlens") is not None and keywords["cu_seqlens"] is not bounds:
            raise ValueError("cu_seq_lens_q: it is another name for cu_seqlens, so give only one of them")
        keywords["cu_seqlens"] = bounds
    for name in _IMPLIED_BY_BOUNDS:
        if keywords.pop(name, None) is not None and keywords.get("cu_seqlens") is None:
            raise ValueError(f"{name}: expected cu_seq_lens_q beside it")
    return keywords


def read_positions(position_ids: Tensor, shape: tuple[int, int], device: torch.device) -> Tensor:
    """As (B, S) int64 on `device`."""
    check_is_tensor("position_ids", position_ids)
    check_dtype("position_ids", position_ids.dtype, INDEX_DTYPES)
    batch, seqlen = shape
    rows = position_ids.unsqueeze(0) if position_ids.dim() == 1 else position_ids
    if rows.dim() != 2 or rows.shape[1] != seqlen or (rows.shape[0] != batch and rows.shape[0] != 1):
        raise ValueError(
            f"position_ids: expected shape (B, S) = {(batch, seqlen)}, (1, S) or (S,), got {tuple(position_ids.shape)}"
        )
    return rows.to(device, torch.int64).expand(batch, seqlen)


def number_by_positions(positions: Tensor, seq_idx: Optional[Tensor], group: Any) -> Tensor:
    """A `seq_idx` that changes where the positions start again, and where the given one changes."""
    earlier, last = (0, positions[:, :1] - 1) if group is None else _before_this_rank(positions, group)
    numbers = earlier + _starts(positions, torch.cat([last, positions], 1)[:, :-1]).cumsum(1)
    if seq_idx is None:
        return numbers
    return 2 * seq_idx.long() + numbers % 2


def _starts(positions: Tensor, previous: Tensor) -> Tensor:
    """Not only at 0, because a collator can be told to count from another number."""
    return (positions == 0) | (positions <= previous)


def _before_this_rank(positions: Tensor, group: Any) -> tuple[Any, Tensor]:
    """How many documents start on the earlier ranks, and the last position there, both as (B, 1)."""
    # The sums turn what an empty slice lacks into zeros.
    parts = positions[:, :1], positions[:, -1:], _starts(positions[:, 1:], positions[:, :-1]), positions[:, :1] * 0 + 1
    own = torch.stack([part.sum(1, keepdim=True) for part in parts])
    everyone = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, own, group=group)
    count, previous = torch.zeros_like(own[0]), torch.full_like(own[0], -1)
    for first, last, inner_starts, has_tokens in everyone[: dist.get_rank(group)]:
        count = count + has_tokens * _starts(first, previous) + inner_starts
        previous = torch.where(has_tokens > 0, last, previous)
    return count, previous


def forget_earlier_documents(inference_params: Any, positions: Tensor, cu_seqlens: Optional[Tensor]) -> None:
    """Zero the cached states of the sequences that a call continues with position 0."""
    if positions.shape[1] == 0:
        return
    if cu_seqlens is None:
        is_new = positions[:, 0] == 0
    else:
        firsts = cu_seqlens[:-1].long().clamp(0, positions.shape[1] - 1)
        is_new = (positions[0].index_select(0, firsts) == 0) & (cu_seqlens[1:] > cu_seqlens[:-1])
    for key, cache in inference_params.key_value_memory_dict.items():
        if not isinstance(cache, (tuple, list)) or not cache or not isinstance(cache[0], Tensor):
            continue  # kept by a mixer of the user's, in a layout of its own
        if key_values.holds_keys(cache):
            key_values.forget_documents(inference_params, key, is_new)
            continue
        for part in rows_in_use(cache, inference_params, is_new.shape[0]):
            part.masked_fill_(is_new.view(-1, *(1,) * (part.dim() - 1)), 0)
