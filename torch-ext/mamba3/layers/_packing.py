"""The ways in which transformers marks packed documents, as the `seq_idx` and `cu_seqlens` that the ops take."""

from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import INDEX_DTYPES, check_cu_seqlens, check_tensor
from .._core.documents import number_documents
from .._core.internals import assert_on_device


def packing_of(keywords: dict[str, Any], shape: tuple[int, int], device: torch.device) -> dict[str, Any]:
    """For inputs of `shape` (B, S). `position_ids` counts only if nothing else marks the documents."""
    seq_idx, cu_seqlens, flat_bounds = (keywords.get(name) for name in ("seq_idx", "cu_seqlens", "cu_seq_lens_q"))
    if cu_seqlens is None and flat_bounds is not None:
        seq_idx, cu_seqlens = _from_flat_bounds(seq_idx, flat_bounds, shape, device)
    elif seq_idx is None and cu_seqlens is None and keywords.get("position_ids") is not None:
        seq_idx = _from_positions(keywords["position_ids"], shape, device)
    return {"seq_idx": seq_idx, "cu_seqlens": cu_seqlens}


def convolution_seq_idx(keywords: dict[str, Any], shape: tuple[int, int], device: torch.device) -> Optional[Tensor]:
    """A model with a cache puts the cached tokens before the new ones here, and leaves the keywords as they are."""
    packing = packing_of(keywords, shape, device)
    if packing["cu_seqlens"] is not None:
        check_cu_seqlens(packing["cu_seqlens"], shape[0], device)
    flat_bounds = keywords.get("cu_seq_lens_q")
    stands_alone = keywords.get("seq_idx") is None and keywords.get("cu_seqlens") is None
    if stands_alone and flat_bounds is not None:
        if flat_bounds.shape[0] != shape[0] + 1:
            _require(
                flat_bounds[-1] == shape[0] * shape[1],
                "cu_seq_lens_q: expected its last bound to be the number of tokens. "
                "A cache adds tokens of its own, so run packed documents with use_cache=False",
            )
        elif shape[0] == 1:  # one document, which the cached tokens belong to
            return None
    return number_documents(packing["seq_idx"], packing["cu_seqlens"], shape, device)


def scan_seq_idx(keywords: dict[str, Any], shape: tuple[int, int], device: torch.device) -> Optional[Tensor]:
    """For Mamba-1, whose states would have a row for each sequence of `cu_seqlens`. A cache has one for each row."""
    packing = packing_of(keywords, shape, device)
    if packing["cu_seqlens"] is not None:
        check_cu_seqlens(packing["cu_seqlens"], shape[0], device)
    return number_documents(packing["seq_idx"], packing["cu_seqlens"], shape, device)


def _from_flat_bounds(
    seq_idx: Optional[Tensor], bounds: Tensor, shape: tuple[int, int], device: torch.device
) -> tuple[Optional[Tensor], Optional[Tensor]]:
    """Flash attention's bounds count the tokens of all rows, laid end to end."""
    check_tensor("cu_seq_lens_q", bounds, INDEX_DTYPES, device)
    if bounds.dim() != 1 or bounds.shape[0] < 2:
        raise ValueError(f"cu_seq_lens_q: expected shape (n + 1,) for n documents, got {tuple(bounds.shape)}")
    batch, seqlen = shape
    if batch == 1:
        return seq_idx, bounds
    if seq_idx is not None:
        check_tensor("seq_idx", seq_idx, INDEX_DTYPES, device, ("B, S", shape))
    flat_seq_idx = None if seq_idx is None else seq_idx.reshape(1, -1)
    numbers: Any = number_documents(flat_seq_idx, bounds, (1, batch * seqlen), device)
    numbers = numbers.view(shape)
    if bounds.shape[0] == batch + 1:  # a document for each row, if the bounds leave out padding or cached tokens
        numbers = torch.where(bounds[-1] == batch * seqlen, numbers, 0 if seq_idx is None else seq_idx)
    return numbers, None


def _from_positions(position_ids: Tensor, shape: tuple[int, int], device: torch.device) -> Tensor:
    """A document starts where the position returns to 0. Cached tokens, which have none, belong to the first."""
    batch, seqlen = shape
    check_tensor("position_ids", position_ids, INDEX_DTYPES, device)
    if position_ids.dim() != 2 or position_ids.shape[0] not in (1, batch) or position_ids.shape[1] > seqlen:
        raise ValueError(f"position_ids: expected shape (B, S) = {shape} or (1, S), got {tuple(position_ids.shape)}")
    starts = position_ids[:, 1:] == 0
    return F.pad(starts, (seqlen - starts.shape[1], 0)).cumsum(1).expand(shape)


def _require(condition: Tensor, message: str) -> None:
    # A graph cannot wait for the answer.
    if torch.compiler.is_compiling() or (condition.is_cuda and torch.cuda.is_current_stream_capturing()):
        assert_on_device(condition, message)
    elif not condition:
        raise ValueError(message)
