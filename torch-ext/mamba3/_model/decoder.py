"""A batch of sequences on its way through the language model: their caches, and the graphs that advance them."""

import contextlib
import threading
import weakref
from collections.abc import Hashable, Iterator
from itertools import accumulate
from typing import Any, Callable, NamedTuple, Optional

import torch
from torch import Tensor

from .._core.caches import InferenceParams
from .._core.device import autocast_dtype
from .._core.matvec import call_linear
from .._layer import calls
from .._modules.block import round_up
from .._modules.key_values import KeyValueCache
from .._state import State
from . import pool
from .capture import Captured, between_captures, capture
from .fingerprint import fingerprint

# Up to about this many tokens, the card gets through a prompt sooner than the host can hand it the work.
_SHORT_PROMPTS = 1024
# With so many bytes in a layer's states, moving them is all that a step does. Ranks above 1 need twice as many.
_RING_BYTES = 64 << 20
_RING_WINDOW = 8


class _Packed(NamedTuple):
    """Prompts end to end, in a row that may be longer than they are."""

    tokens: Tensor  # (1, S)
    bounds: Tensor  # (B + 1,)
    captured: Optional[Captured] = None


class Decoder(InferenceParams):
    """Also what the layers take as `inference_params`. It must not refer to the model, or it would keep it alive."""

    def __init__(self, model: Any, batch: int, length: int, use_graph: bool, is_plain: bool) -> None:
        """`is_plain`: the model is on a card and has no code of its user's, which could tell how it is driven."""
        super().__init__(length, batch)
        self.tokens = torch.zeros(batch, 1, dtype=torch.int64, device=device_of(model))
        self.captured: Optional[Captured] = None
        self._short_prompts: dict[int, _Packed] = {}  # by their padded length
        self._allocate(model, use_graph)
        self.is_plain = is_plain and self.lengths_per_sample is None
        self.rings: Any = None
        if self.is_plain and _ring_pays(model, self.key_value_memory_dict):
            dtype = autocast_dtype(self.tokens.device)
            self.rings = pool.allocate_rings(model, self.key_value_memory_dict, _RING_WINDOW, 1, dtype)
            self.positions = self.tokens.new_zeros(batch, dtype=torch.int32)
        self.keeps_keys = any(isinstance(cache, KeyValueCache) for cache in self.key_value_memory_dict.values())

    def _allocate(self, model: Any, use_graph: bool) -> None:
        self.max_seqlen, dtype = _capacity(self.max_seqlen), autocast_dtype(self.tokens.device)
        self.key_value_memory_dict = model.allocate_inference_cache(
            self.max_batch_size, max_seqlen=self.max_seqlen, dtype=dtype
        )
        if not all(isinstance(cache, State) for cache in self.key_value_memory_dict.values()):
            self.lengths_per_sample = self.tokens.new_zeros(self.max_batch_size, dtype=torch.int32)

    def capture(self, model: Any, may_draw: bool) -> None:
        """This runs a step, so it comes before `prefill`."""
        self.seqlen_offset = self.max_seqlen - 1
        self.captured = capture_step(lambda: self._step(model), self.tokens.device, may_draw)

    def prefill(self, model: Any, prompts: list[Tensor]) -> Tensor:
        """Start afresh from the prompts, and return the logits after each. The next call may overwrite them."""
        self.reset(self.max_seqlen, self.max_batch_size)
        lengths = [len(prompt) for prompt in prompts]
        with between_captures(self.tokens.device):  # for an adapter's dropout
            logits = self._score_prompts(model, prompts, lengths)
        self.seqlen_offset = max(lengths)
        if self.rings is not None:
            self.positions.zero_()
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.copy_(torch.tensor(lengths), non_blocking=True)
        return logits

    def advance(self, model: Any, tokens: Tensor) -> Tensor:
        """The logits after one more token per sequence. The next call may overwrite them."""
        self.tokens.copy_(tokens.unsqueeze(1))
        if self.captured is None:
            logits = self._step(model)
        else:
            self.captured.graph.replay()
            logits = self.captured.output
        self.seqlen_offset += 1
        return logits

    def _step(self, model: Any) -> Tensor:
        logits = self._score_tokens(model)
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.add_(1)
        if self.rings is not None:
            self.positions.add_(1)
        return logits

    def _score_prompts(self, model: Any, prompts: list[Tensor], lengths: list[int]) -> Tensor:
        """Unequal ones are packed, not padded."""
        if self.is_plain and sum(lengths) <= _SHORT_PROMPTS:
            return self._score_short_prompts(model, prompts, lengths)
        if len(set(lengths)) == 1:
            return call_linear(model.lm_head, model.backbone(torch.stack(prompts), self)[:, -1])
        bounds = torch.tensor([0, *accumulate(lengths)], device=self.tokens.device)
        return self._score_packed(model, _Packed(torch.cat(prompts)[None], bounds))

    def _score_short_prompts(self, model: Any, prompts: list[Tensor], lengths: list[int]) -> Tensor:
        """In a row of one of six lengths, whose second use captures it. Eager calls pad too, for the same bits."""
        total = sum(lengths)
        size = round_up(total, 128 if total <= 512 else 256)
        is_new = size not in self._short_prompts
        if is_new:
            self._short_prompts[size] = _Packed(self.tokens.new_zeros(1, size), self.tokens.new_zeros(len(lengths) + 1))
        packed = self._short_prompts[size]
        torch.cat(prompts, out=packed.tokens[0, :total])
        packed.bounds.copy_(torch.tensor([0, *accumulate(lengths)]), non_blocking=True)
        if not is_new and packed.captured is None and self.captured is not None:
            captured = capture_step(lambda: self._score_packed(model, packed), self.tokens.device, False, self.captured)
            packed = self._short_prompts[size] = packed._replace(captured=captured)
            if captured is None:
                self.captured = None
        if packed.captured is None:
            return self._score_packed(model, packed)
        packed.captured.graph.replay()
        return packed.captured.output

    def _score_packed(self, model: Any, packed: _Packed) -> Tensor:
        hidden = model.backbone(packed.tokens, self, cu_seqlens=packed.bounds)
        return call_linear(model.lm_head, hidden[0, packed.bounds[1:] - 1])

    def _score_tokens(self, model: Any) -> Tensor:
        params = self if self.rings is None else calls.PoolCall(self._step_with_ring)
        return call_linear(model.lm_head, model.backbone(self.tokens, params)[:, 0])

    def _step_with_ring(self, layer: Any, u: Tensor) -> Tensor:
        state, ring = self.key_value_memory_dict[layer.layer_idx], self.rings[layer.layer_idx]
        return calls.step(layer, u, state, None, None, None, ring=ring, positions=self.positions)


class ForwardDecoder(Decoder):
    """For a model of the user's, of which it calls only what the official loop does."""

    def _allocate(self, model: Any, use_graph: bool) -> None:
        if use_graph:  # otherwise the layers add their own caches
            dtype = autocast_dtype(self.tokens.device) or next(model.parameters()).dtype
            self.key_value_memory_dict = model.allocate_inference_cache(self.max_batch_size, self.max_seqlen, dtype)
            self.lengths_per_sample = self.tokens.new_zeros(self.max_batch_size, dtype=torch.int32)

    def _score_prompts(self, model: Any, prompts: list[Tensor], lengths: list[int]) -> Tensor:
        if len(set(lengths)) > 1:
            raise ValueError("input_ids: expected prompts of one length, because the model has a forward of its own")
        return last_logits(model, torch.stack(prompts), None, self, 1)[:, -1]

    def _score_tokens(self, model: Any) -> Tensor:
        lengths = self.lengths_per_sample
        positions = torch.full_like(self.tokens, self.seqlen_offset) if lengths is None else lengths[:, None].long()
        return last_logits(model, self.tokens, positions, self, 1)[:, -1]


def last_logits(model: Any, tokens: Tensor, positions: Optional[Tensor], params: InferenceParams, count: int) -> Tensor:
    return model(tokens, position_ids=positions, inference_params=params, num_last_tokens=count).logits


def capture_step(
    step: Callable[[], Tensor], device: torch.device, may_draw: bool, beside: Optional[Captured] = None
) -> Optional[Captured]:
    dtype = autocast_dtype(device)
    # Autocast's cached copies of the weights would be freed under the graph.
    with torch.autocast("cuda", dtype, enabled=dtype is not None, cache_enabled=False):
        return capture(step, device, may_draw, beside)


def decodes_by_parts(model: Any) -> bool:
    """Whether its backbone and its head are all there is to the model."""
    return getattr(model, "_decodes_by_parts", False)


def device_of(model: Any) -> torch.device:
    return (model.lm_head.weight if decodes_by_parts(model) else next(model.parameters())).device


def _ring_pays(model: Any, states: dict[int, State]) -> bool:
    """Only on the kernels, and with 16-bit activations."""
    return len(states) > 0 and all(
        block.mixer.path != "torch"
        and block.mixer.layer_idx == index
        and states[index].k.dtype.itemsize == 2
        and states[index].ssm.nbytes >= _RING_BYTES * min(block.mixer.mimo_rank, 2)
        for index, block in enumerate(model.backbone.layers)
    )


def _capacity(length: int) -> int:
    """Attention reads its whole cache. Four sizes to an octave waste little of that, and let calls share a graph."""
    return round_up(length, max(256, 2 ** length.bit_length() // 8))


# Kept beside the models and not in them, because a graph can be neither copied nor pickled.
_idle: "weakref.WeakKeyDictionary[Any, list[tuple[Hashable, Decoder]]]" = weakref.WeakKeyDictionary()
_lending = threading.Lock()


@contextlib.contextmanager
def decoder_for(model: Any, batch: int, length: int, use_graph: bool) -> Iterator[Decoder]:
    """Lends a captured decoder that still fits, or makes one. While it is lent, no other caller can have it."""
    is_known = decodes_by_parts(model)
    modules = fingerprint(model) if is_known else None
    conditions = _conditions(model, modules, batch) if use_graph and modules is not None else None
    decoder = _borrow(model, conditions, length)
    if decoder is None:
        is_plain = modules is not None and device_of(model).type == "cuda"
        decoder = (Decoder if is_known else ForwardDecoder)(model, batch, length, use_graph, is_plain)
        if use_graph:
            decoder.capture(model, may_draw=conditions is None)
    yield decoder
    if conditions is not None and decoder.captured is not None:
        with _lending:
            _idle.setdefault(model, []).append((conditions, decoder))


def _borrow(model: Any, conditions: Optional[Hashable], length: int) -> Optional[Decoder]:
    """A miss frees the oldest, so that a model has no more graphs than it has had callers at once."""
    with _lending:
        idle = _idle.get(model, [])
        for index, (known, decoder) in enumerate(idle):
            if known == conditions and (not decoder.keeps_keys or decoder.max_seqlen == _capacity(length)):
                return idle.pop(index)[1]
        del idle[: None if conditions is None else 1]
        return None


def _conditions(model: Any, modules: Hashable, batch: int) -> Hashable:
    """What a graph has built in."""
    device, matmul = model.lm_head.weight.device, torch.backends.cuda.matmul
    sums = matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction
    modes = autocast_dtype(device), torch.is_inference_mode_enabled(), matmul.fp32_precision, sums
    return batch, device, torch.cuda.current_stream(device), modules, modes
