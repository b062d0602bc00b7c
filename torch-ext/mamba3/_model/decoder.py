"""A batch of sequences on its way through the language model: their caches, and the graph that advances them."""

import contextlib
import weakref
from collections.abc import Hashable, Iterator
from itertools import accumulate
from typing import Any, Optional

import torch
from torch import Tensor


class Decoder:
    """Also what the layers take as `inference_params`. It must not refer to the model, or it would keep it alive."""

    def __init__(self, model: Any, batch: int) -> None:
        device = model.lm_head.weight.device
        self.seqlen_offset = 0
        self.key_value_memory_dict = model.allocate_inference_cache(batch, dtype=_autocast_dtype(device))
        self.tokens = torch.zeros(batch, 1, dtype=torch.int64, device=device)
        self.graph: Optional[tuple[torch.cuda.CUDAGraph, Tensor]] = None  # and the logits that it writes

    def capture(self, model: Any) -> None:
        """This runs a step, so it comes before `prefill`."""
        device, graph = self.tokens.device, torch.cuda.CUDAGraph()
        dtype = _autocast_dtype(device)
        # Autocast's cached copies of the weights would be freed under the graph.
        with torch.cuda.device(device), torch.autocast("cuda", dtype, enabled=dtype is not None, cache_enabled=False):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._step(model)
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self.graph = graph, self._step(model)

    def prefill(self, model: Any, prompts: list[Tensor]) -> Tensor:
        """Start afresh from the prompts, and return the logits after each. Unequal ones are packed, not padded."""
        self.seqlen_offset = 0
        lengths = [len(prompt) for prompt in prompts]
        if len(set(lengths)) == 1:
            return model.lm_head(model.backbone(torch.stack(prompts), self)[:, -1])
        bounds = torch.tensor([0, *accumulate(lengths)], device=self.tokens.device)
        return model.lm_head(model.backbone(torch.cat(prompts)[None], self, cu_seqlens=bounds)[0, bounds[1:] - 1])

    def advance(self, model: Any, tokens: Tensor) -> Tensor:
        """The logits after one more token per sequence. The next call may overwrite them."""
        self.tokens.copy_(tokens.unsqueeze(1))
        if self.graph is None:
            return self._step(model)
        graph, logits = self.graph
        graph.replay()
        return logits

    def _step(self, model: Any) -> Tensor:
        self.seqlen_offset = 1
        return model.lm_head(model.backbone(self.tokens, self)[:, 0])


def _autocast_dtype(device: torch.device) -> Optional[torch.dtype]:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


# Kept beside the models and not in them, because a graph can be neither copied nor pickled.
_captured: "weakref.WeakKeyDictionary[Any, tuple[Hashable, Decoder]]" = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def decoder_for(model: Any, batch: int, use_graph: bool) -> Iterator[Decoder]:
    """Lends the model's last captured decoder if it still fits. While it is lent, no other caller can have it."""
    known_conditions, decoder = _captured.pop(model, (None, None))
    conditions = _conditions(model, batch) if use_graph else None
    if decoder is None or conditions != known_conditions:
        decoder = None  # frees its memory first
        decoder = Decoder(model, batch)
        if use_graph:
            decoder.capture(model)
    yield decoder
    if use_graph:
        _captured[model] = conditions, decoder


def _conditions(model: Any, batch: int) -> Hashable:
    """What a graph has built in. The values of the weights are not among it."""
    device = model.lm_head.weight.device
    weights = tuple((x.data_ptr(), x.dtype, x.shape) for x in model.parameters())
    layers = tuple((block.mixer.path, block.mixer.A_activation) for block in model.backbone.layers)
    modes = _autocast_dtype(device), torch.is_inference_mode_enabled(), torch.backends.cuda.matmul.fp32_precision
    return batch, device, torch.cuda.current_stream(device), weights, layers, modes
