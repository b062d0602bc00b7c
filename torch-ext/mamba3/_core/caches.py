"""`InferenceParams`, and how a layer finds its rows of the cache in it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Callable, Optional

import torch
from torch import Tensor

from .checks import warn


@dataclasses.dataclass
class InferenceParams:
    """What the layers remember from call to call. The caller adds each call's tokens to `seqlen_offset`.

    Args:
        max_seqlen: how many tokens a cache for attention holds.
        seqlen_offset: at 0 a call overwrites the caches, and past it continues from them.
        batch_size_offset: the first row that a call uses, if the caches have more rows than it has sequences.
        key_value_memory_dict: each layer's cache, under its `layer_idx`. A layer adds its own if it is missing.
        lengths_per_sample: the tokens so far of each row, on the device. Attention reads it in place of the offset.
    """

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[Any, Any] = dataclasses.field(default_factory=dict)
    lengths_per_sample: Optional[Tensor] = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        """Start again with the same caches."""
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


def whole_cache(layer: Any, inference_params: Any, sequences: int, allocate: Callable[[Any, int], Any]) -> Any:
    """The layer's entry, which `allocate(layer, rows)` makes if there is none."""
    if layer.layer_idx is None:
        raise ValueError("inference_params: the layer needs a layer_idx to find its cache, and was built without one")
    caches = inference_params.key_value_memory_dict
    if layer.layer_idx not in caches:
        caches[layer.layer_idx] = allocate(layer, sequences)
    return caches[layer.layer_idx]


def rows_in_use(parts: Sequence[Any], inference_params: Any, sequences: int) -> Sequence[Any]:
    """Views of the rows that a call's sequences have. A part may be None."""
    rows = parts[0].shape[0]
    if rows == sequences:
        return parts
    first = getattr(inference_params, "batch_size_offset", 0)
    if not 0 <= first <= rows - sequences:
        raise ValueError(f"inference_params: expected a cache with rows {first} to {first + sequences - 1}, got {rows}")
    return [None if part is None else part[first : first + sequences] for part in parts]


def states_of(
    layer: Any, inference_params: Any, sequences: int, allocate: Callable[[Any, int], Any], is_zeroed: bool = False
) -> Sequence[Tensor]:
    """A recurrent layer's states for this call."""
    states = inference_params.key_value_memory_dict.get(layer.layer_idx)
    if states is None or states[0].shape[0] != sequences:
        states = rows_in_use(whole_cache(layer, inference_params, sequences, allocate), inference_params, sequences)
    return [part.zero_() for part in states] if is_zeroed else states


def warn_of_lost_gradient(layer: Any, advice: str = "To decode, use torch.no_grad()") -> None:
    """For a continued call whose input requires one."""
    if layer.training and torch.is_grad_enabled():
        warn(
            "mamba3: with inference_params past offset 0 the layer records nothing for autograd, so its input and its "
            f"parameters get no gradient. {advice}"
        )
