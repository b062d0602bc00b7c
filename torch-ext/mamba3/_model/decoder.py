"""A batch of sequences on its way through the language model: their caches, and the graph that advances them."""

import contextlib
import threading
import weakref
from collections.abc import Hashable, Iterator
from itertools import accumulate
from typing import Any, Optional

import torch
from torch import Tensor

from .capture import Captured, between_captures, capture
from .fingerprint import fingerprint


class Decoder:
    """Also what the layers take as `inference_params`. It must not refer to the model, or it would keep it alive."""

    def __init__(self, model: Any, batch: int) -> None:
        device = model.lm_head.weight.device
        self.seqlen_offset = 0
        self.key_value_memory_dict = model.allocate_inference_cache(batch, dtype=_autocast_dtype(device))
        self.tokens = torch.zeros(batch, 1, dtype=torch.int64, device=device)
        self.captured: Optional[Captured] = None

    def capture(self, model: Any, may_draw: bool) -> None:
        """This runs a step, so it comes before `prefill`."""
        dtype = _autocast_dtype(self.tokens.device)
        # Autocast's cached copies of the weights would be freed under the graph.
        with torch.autocast("cuda", dtype, enabled=dtype is not None, cache_enabled=False):
            self.captured = capture(lambda: self._step(model), self.tokens.device, may_draw)

    def prefill(self, model: Any, prompts: list[Tensor]) -> Tensor:
        """Start afresh from the prompts, and return the logits after each. Unequal ones are packed, not padded."""
        self.seqlen_offset = 0
        lengths = [len(prompt) for prompt in prompts]
        with between_captures(self.tokens.device):  # for an adapter's dropout
            if len(set(lengths)) == 1:
                return model.lm_head(model.backbone(torch.stack(prompts), self)[:, -1])
            bounds = torch.tensor([0, *accumulate(lengths)], device=self.tokens.device)
            return model.lm_head(model.backbone(torch.cat(prompts)[None], self, cu_seqlens=bounds)[0, bounds[1:] - 1])

    def advance(self, model: Any, tokens: Tensor) -> Tensor:
        """The logits after one more token per sequence. The next call may overwrite them."""
        self.tokens.copy_(tokens.unsqueeze(1))
        if self.captured is None:
            return self._step(model)
        self.captured.graph.replay()
        return self.captured.output

    def _step(self, model: Any) -> Tensor:
        self.seqlen_offset = 1
        return model.lm_head(model.backbone(self.tokens, self)[:, 0])


def _autocast_dtype(device: torch.device) -> Optional[torch.dtype]:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


# Kept beside the models and not in them, because a graph can be neither copied nor pickled.
_idle: "weakref.WeakKeyDictionary[Any, list[tuple[Hashable, Decoder]]]" = weakref.WeakKeyDictionary()
_lending = threading.Lock()


@contextlib.contextmanager
def decoder_for(model: Any, batch: int, use_graph: bool) -> Iterator[Decoder]:
    """Lends a captured decoder that still fits, or makes one. While it is lent, no other caller can have it."""
    conditions = _conditions(model, batch) if use_graph else None
    decoder = _borrow(model, conditions)
    if decoder is None:
        decoder = Decoder(model, batch)
        if use_graph:
            decoder.capture(model, may_draw=conditions is None)
    yield decoder
    if conditions is not None and decoder.captured is not None:
        with _lending:
            _idle.setdefault(model, []).append((conditions, decoder))


def _borrow(model: Any, conditions: Optional[Hashable]) -> Optional[Decoder]:
    """A miss frees the oldest, so that a model has no more graphs than it has had callers at once."""
    with _lending:
        idle = _idle.get(model, [])
        for index, (known, _) in enumerate(idle):
            if known == conditions:
                return idle.pop(index)[1]
        del idle[: None if conditions is None else 1]
        return None


def _conditions(model: Any, batch: int) -> Optional[Hashable]:
    """What a graph has built in, or None if it may serve only the call that captures it."""
    device, modules, matmul = model.lm_head.weight.device, fingerprint(model), torch.backends.cuda.matmul
    if modules is None:
        return None
    sums = matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction
    modes = _autocast_dtype(device), torch.is_inference_mode_enabled(), matmul.fp32_precision, sums
    return batch, device, torch.cuda.current_stream(device), modules, modes
