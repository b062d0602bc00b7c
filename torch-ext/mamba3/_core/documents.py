"""Documents, packed sequences and rows of a pool, handled on the device so that the host never learns their values."""

from collections.abc import Sequence
from typing import NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .checks import INDEX_DTYPES, check_tensor

# A sequence costs blocks and workspace even if it is empty, so there is not one in reserve for every token.
_LEAST_SPARE_SEQUENCES = 32
_TOKENS_PER_SPARE_SEQUENCE = 512
_FOUND = "mamba3_documents"


class Documents(NamedTuple):
    """B rows of S tokens, laid end to end as one row of packed sequences."""

    cu_seqlens: Tensor  # every row starts a sequence, and those left over at the end are empty
    restarts: Tensor  # (B, S): a document starts here but no sequence does, so the log decay must be set to -inf


def find_documents(
    seq_idx: Tensor, cu_seqlens: Optional[Tensor], shape: tuple[int, int], device: torch.device
) -> Documents:
    """A document starts wherever `seq_idx` changes. `cu_seqlens`, already checked, is kept if it is given.

    Either kind of start keeps finite values apart. Only a sequence's also stops a NaN.
    """
    check_tensor("seq_idx", seq_idx, INDEX_DTYPES, device, ("B, S", shape))
    known = None if torch.compiler.is_compiling() else getattr(seq_idx, _FOUND, None)
    if known is not None and known[0] is cu_seqlens:
        return known[1]
    batch, seqlen = shape
    changes = seq_idx != torch.cat([seq_idx[:, :1], seq_idx[:, :-1]], 1)
    if cu_seqlens is not None:
        restarts = F.pad(changes, (0, 1)).index_fill(1, cu_seqlens.long().clamp(0, seqlen), False)
        return Documents(cu_seqlens, restarts[:, :seqlen])

    spare = _LEAST_SPARE_SEQUENCES + batch * seqlen // _TOKENS_PER_SPARE_SEQUENCE
    restarts = changes & (changes.flatten().cumsum(0).view(shape) > spare)
    opens = (changes & ~restarts) | (torch.arange(seqlen, device=device) == 0)
    # Summed flat, because Inductor in torch 2.11 cannot search a view.
    sequences_so_far = opens.flatten().cumsum(0)
    return Documents(torch.searchsorted(sequences_so_far, torch.arange(1, batch + spare + 2, device=device)), restarts)


def with_documents_found(
    seq_idx: Tensor, cu_seqlens: Optional[Tensor], shape: tuple[int, int], device: torch.device
) -> Tensor:
    """A copy of `seq_idx` that carries its documents, so that a model finds them once for all of its layers.

    Whatever stands between the model and a layer sees an ordinary tensor.
    """
    if torch.compiler.is_compiling() or 0 in shape:
        return seq_idx
    copy = seq_idx.clone()
    setattr(copy, _FOUND, (cu_seqlens, find_documents(seq_idx, cu_seqlens, shape, device)))
    return copy


def number_documents(
    seq_idx: Optional[Tensor], cu_seqlens: Optional[Tensor], shape: tuple[int, int], device: torch.device
) -> Optional[Tensor]:
    """The other way round: a `seq_idx` that also changes at each bound of `cu_seqlens`, and is -1 outside them."""
    if cu_seqlens is None:
        return seq_idx
    bounds = sequence_bounds(*shape, cu_seqlens, device)
    numbers, is_inside = (x.unsqueeze(0) for x in sequence_of(torch.arange(shape[1], device=device), bounds))
    if seq_idx is not None:
        numbers = numbers + find_documents(seq_idx, cu_seqlens, shape, device).restarts.cumsum(1)
        is_inside = is_inside & (seq_idx >= 0)
    return torch.where(is_inside, numbers, -1)


def keep_where(mask: Tensor, x: Tensor) -> Tensor:
    """Zero `x` outside `mask`, which has the leading axes of `x`."""
    return torch.where(mask.reshape(*mask.shape, *(1,) * (x.dim() - mask.dim())), x, 0)


def take_rows(x: Tensor, index: Tensor, mask: Tensor) -> Tensor:
    """`x[index]` where `mask` holds and zero elsewhere. No index, however wrong, reads out of bounds."""
    if x.shape[0] == 0:
        return x.new_zeros(*index.shape, *x.shape[1:])
    rows = x.index_select(0, index.flatten().clamp(0, x.shape[0] - 1))
    return keep_where(mask, rows.reshape(*index.shape, *x.shape[1:]))


def sequence_bounds(batch: int, seqlen: int, cu_seqlens: Optional[Tensor], device: torch.device) -> Tensor:
    """Where each sequence starts among the B * S tokens, and where the last one ends."""
    if cu_seqlens is None:
        return torch.arange(batch + 1, device=device) * seqlen
    return cu_seqlens.long().clamp(0, seqlen).contiguous()


def sequence_of(positions: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """The sequence that holds each position, and whether there is one."""
    sequence = torch.searchsorted(bounds, positions, right=True) - 1
    count = bounds.shape[0] - 1
    return sequence.clamp(0, max(count - 1, 0)), (sequence >= 0) & (sequence < count)


def put_rows(parts: Sequence[Tensor], slots: Tensor, mask: Tensor, rows: Sequence[Tensor]) -> None:
    """`part[slots] = new` where `mask` holds, for each part and its new rows."""
    if slots.shape[0] == 0 or parts[0].shape[0] == 0:
        return
    # A scatter cannot skip rows. A masked row repeats the first real write; if there is none, row 0 is left as it is.
    source = torch.where(mask, torch.arange(slots.shape[0], device=slots.device), mask.int().argmax())
    target = torch.where(mask[source], slots[source], 0).long()
    for part, new in zip(parts, rows):
        part[target] = torch.where(mask.any(), new[source].to(part.dtype), part[:1])
