"""What `Mamba` and `Mamba2` share: a convolution before a scan, and a cache with a state for each."""

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor, nn

from .._core.caches import states_of, warn_of_lost_gradient
from .._core.checks import check_is_tensor, count_packed

Documents = dict[str, Optional[Tensor]]  # `seq_idx` and `cu_seqlens`, as the ops take them


def count_sequences(name: str, x: Tensor, width: int, cu_seqlens: Optional[Tensor]) -> int:
    """Checks a mixer's input."""
    check_is_tensor(name, x)
    if x.dim() != 3 or x.shape[2] != width:
        raise ValueError(f"{name}: expected shape (B, S, {width}), got {tuple(x.shape)}")
    return x.shape[0] if cu_seqlens is None else count_packed(cu_seqlens, x.shape[0], x.device)


class RecurrentMixer(nn.Module):
    """A subclass has `_scan(u, documents, cache, is_continued)`, `_step(u, *cache)` and `allocate_inference_cache`."""

    d_model: int
    layer_idx: Optional[int]
    spans_ranks = False  # see set_context_group
    _scan: Any
    _step: Any
    allocate_inference_cache: Any

    def _mix(self, name: str, u: Tensor, documents: Documents, inference_params: Any) -> Tensor:
        sequences = count_sequences(name, u, self.d_model, documents["cu_seqlens"])
        if inference_params is None:
            return self._scan(u, documents, None, False)
        cache = self._get_states_from_cache(inference_params, sequences)
        if inference_params.seqlen_offset == 0:
            return self._scan(u, documents, cache, False)
        if u.requires_grad:
            warn_of_lost_gradient(self)
        if u.shape[1] == 1 and documents["cu_seqlens"] is None:
            return self.step(u, *cache)[0]
        with torch.no_grad():
            return self._scan(u, documents, cache, True)

    @torch.no_grad()
    def step(self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Decode one token, (B, 1, d_model). Returns the output and the two states, which have advanced in place."""
        count_sequences("hidden_states", hidden_states, self.d_model, None)
        if hidden_states.shape[1] != 1:
            raise ValueError(f"hidden_states: expected one token, got {hidden_states.shape[1]}; `forward` takes more")
        return self._step(hidden_states[:, 0], conv_state, ssm_state).unsqueeze(1), conv_state, ssm_state

    def _get_states_from_cache(
        self, inference_params: Any, batch_size: int, initialize_states: bool = False
    ) -> Sequence[Tensor]:
        """Under its official name, because subclasses that rewrite `forward` call it."""
        return states_of(self, inference_params, batch_size, _allocate, initialize_states)


def _allocate(layer: Any, rows: int) -> Any:
    return layer.allocate_inference_cache(rows, 1)


def store(name: str, cached: Tensor, new: Tensor) -> None:
    if cached.shape != new.shape:
        raise ValueError(f"inference_params: expected a {name} of shape {tuple(new.shape)}, got {tuple(cached.shape)}")
    cached.copy_(new.detach())
