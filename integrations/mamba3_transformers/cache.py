"""`Mamba3Cache`: the layers' states, with the methods that `generate` calls."""

from collections.abc import Iterator
from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from .package import m3


class Mamba3Cache(Cache):
    """Starts empty. A call advances it in place, so `copy.deepcopy` it to continue one prompt in several ways."""

    is_compileable = is_croppable = False

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.reset()

    def reset(self) -> None:
        self.inference_params = m3.InferenceParams(max_seqlen=0, max_batch_size=0)

    def __len__(self) -> int:
        return len(self.inference_params.key_value_memory_dict)

    def __repr__(self) -> str:
        return f"Mamba3Cache(rows={self.batch_size}, tokens={self.get_seq_length()})"

    @property
    def batch_size(self) -> int:
        return self.inference_params.max_batch_size

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """With the padding, as everywhere in transformers."""
        return self.inference_params.seqlen_offset

    def get_max_length(self, layer_idx: Optional[int] = None) -> int:
        return -1

    def make_room(self, blocks: Any, rows: int, tokens: int, dtype: Optional[torch.dtype]) -> None:
        """For a call's tokens. Only attention's keys and values grow, and they double."""
        params, caches = self.inference_params, self.inference_params.key_value_memory_dict
        if params.seqlen_offset == 0:
            params.reset(tokens, rows)
            caches.update({at: block.allocate_inference_cache(rows, tokens, dtype) for at, block in enumerate(blocks)})
        if rows != self.batch_size:
            raise ValueError(f"past_key_values: it holds {self.batch_size} sequences, and the call has {rows}")
        if params.seqlen_offset + tokens > params.max_seqlen:
            added = max(params.max_seqlen, tokens)
            params.max_seqlen += added
            for at, block in enumerate(blocks):
                if isinstance(block.mixer, m3.MHA):
                    caches[at][0].set_(F.pad(caches[at][0], (0, 0, 0, 0, 0, 0, 0, added)))

    def _tensors(self) -> Iterator[Tensor]:
        """Each has a row per sequence. Attention keeps the rows' lengths in attributes of its tuple."""
        for parts in self.inference_params.key_value_memory_dict.values():
            yield from (x for x in (*parts, *getattr(parts, "__dict__", {}).values()) if isinstance(x, Tensor))

    def batch_select_indices(self, indices: Tensor) -> None:
        for tensor in self._tensors():
            tensor.set_(tensor[torch.as_tensor(indices, device=tensor.device)])  # type: ignore[call-overload]
            self.inference_params.max_batch_size = tensor.shape[0]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.batch_size).repeat_interleave(repeats))

    def crop(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("a recurrent state cannot give tokens back; keep a copy.deepcopy of the cache")
