"""From vLLM's pages and block numbers to the package's pool and slots. Nothing here imports vLLM.

To the engine, a layer's state is one run of bytes, so it copies a state in one piece and no part is misaligned.
Page 0 is its null block, which it pads batches with. The pool starts at page 1, so padding gets a negative slot.
"""

import itertools
from collections.abc import Sequence
from typing import Any, Optional

import torch
from mamba3_transformers.package import m3
from torch import Tensor

ALIGNMENT = 128  # bytes


def _offsets(row: Sequence[Tensor]) -> list[int]:
    return [0, *itertools.accumulate(part.nbytes + -part.nbytes % ALIGNMENT for part in row)]


def page_size(row: Sequence[Tensor]) -> int:
    """In bytes. `row` is the state of one sequence, on any device."""
    return _offsets(row)[-1]


def pool_in(pages: Tensor, row: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The four parts of a state, as views of `pages`: (blocks, page size) bytes."""
    return tuple(
        pages[1:, start : start + part.nbytes].view(part.dtype).unflatten(1, part.shape[1:])
        for start, part in zip(_offsets(row), row)
    )


class BatchReader:
    """Turns vLLM's Mamba metadata into a mixer's arguments, once for all layers."""

    def __init__(self, max_sequences: int, draft: int, device: torch.device) -> None:
        # A graph replays decodes, so what it reads must stay at one address.
        self.rows = torch.empty(max_sequences, 1 + draft, dtype=torch.int32, device=device)
        self.current = torch.empty(max_sequences, 1, dtype=torch.int32, device=device)

    def decodes(self, metadata: Any) -> Optional[Any]:
        if not (count := metadata.num_decodes):
            return None
        rows = torch.sub(metadata.state_indices_tensor_d, 1, out=self.rows[:count])
        if metadata.query_start_loc_d is None:
            return m3.Decodes(rows[:, 0])
        # Each token of a draft stores its state in a row of its own. A sequence goes on from the last accepted one.
        last = (metadata.num_accepted_tokens[:, None] - 1).clamp_min(0).long()
        slots = torch.gather(rows, 1, last, out=self.current[:count])[:, 0]
        for index, length in metadata.certain_runs:
            rows[index, length - 1] = rows[index, 0]
            rows[index, : length - 1] = -1
        return m3.Decodes(slots, rows, metadata.query_start_loc_d, metadata.num_decode_tokens)

    def prompts(self, metadata: Any) -> Optional[Any]:
        if not metadata.num_prefills:
            return None
        slots = metadata.state_indices_tensor_p - 1
        return m3.Prompts(metadata.query_start_loc_p, slots, metadata.has_initial_states_p)
