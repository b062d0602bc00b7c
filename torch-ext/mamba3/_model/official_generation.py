"""The official helpers of generation, over this package's loop, sampler and capture.

They serve any model that takes `position_ids`, `inference_params` and `num_last_tokens`, and returns `.logits`.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Callable, Optional, Union

import torch
from torch import Tensor

from .._core.caches import InferenceParams
from .._core.checks import check_range
from .decoder import capture_step, decodes_by_parts, device_of, last_logits
from .generate import Extras, Generated, Prompts, generate
from .sampling import Sampler, beyond_nucleus, penalised

Step = Callable[[Tensor, Tensor, int], Tensor]  # from tokens, their positions and the length so far to logits


def decode(
    input_ids: Prompts,
    model: Any,
    max_length: Optional[int] = None,
    top_k: int = 1,
    top_p: float = 0.0,
    min_p: float = 0.0,
    temperature: float = 1.0,
    repetition_penalty: float = 1.0,
    eos_token_id: Union[int, Sequence[int], None] = None,
    teacher_outputs: Optional[Tensor] = None,
    vocab_size: Optional[int] = None,
    cg: bool = False,
    enable_timing: bool = False,
    output_scores: bool = False,
    streamer: Any = None,
    *,
    max_new_tokens: Optional[int] = None,
    generator: Optional[torch.Generator] = None,
) -> Generated:
    """`Mamba3LM.generate` with the official defaults: no graph, and every column of the logits may be drawn."""
    known_tokens = getattr(model.backbone.embedding, "num_embeddings", None) if decodes_by_parts(model) else None
    if vocab_size is not None:
        check_range("vocab_size", "a size", vocab_size, 1, torch.iinfo(torch.int64).max)
    sampler = Sampler(top_k, top_p, min_p, temperature, repetition_penalty, generator)
    extras = Extras(cg, output_scores, streamer, teacher_outputs, enable_timing)
    limit = max_length, max_new_tokens, eos_token_id, vocab_size
    sequences, scores = generate(model, input_ids, known_tokens, limit, sampler, extras)
    return Generated(sequences, scores or ())


class GenerationMixin:
    """Gives a model `generate`. For `cg=True` the model must also define `allocate_inference_cache`."""

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: Optional[torch.dtype] = None, **kwargs: Any
    ) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define allocate_inference_cache to decode with a graph")

    def generate(
        self,
        input_ids: Prompts,
        max_length: Optional[int] = None,
        top_k: int = 1,
        top_p: float = 0.0,
        min_p: float = 0.0,
        temperature: float = 1.0,
        return_dict_in_generate: bool = False,
        output_scores: bool = False,
        **kwargs: Any,
    ) -> Union[Tensor, list[Tensor], Generated]:
        """Return each prompt with its continuation. `kwargs` are those of `decode`."""
        sampling = top_k, top_p, min_p, temperature
        sequences, scores = decode(input_ids, self, max_length, *sampling, output_scores=output_scores, **kwargs)
        return Generated(sequences, scores if output_scores else None) if return_dict_in_generate else sequences


def sample(logits: Tensor, top_k: int = 1, top_p: float = 0.0, min_p: float = 0.0, temperature: float = 1.0) -> Tensor:
    """A token for each row of `logits`, (B, V), as `generate` draws it."""
    sampler = Sampler(top_k, top_p, min_p, temperature, 1.0, None)
    sampler.check()
    return sampler.draw(logits, None)


def modify_logits_for_min_p_filtering(logits: Tensor, min_p: float) -> None:
    """Rule out, in place, the entries below `min_p`, if that lies between 0 and 1. They are compared as they are."""
    if 0 < min_p < 1:
        logits[logits < min_p] = -math.inf


def modify_logits_for_top_k_filtering(logits: Tensor, top_k: int) -> None:
    """Rule out, in place, all but the `top_k` largest of each row and their ties."""
    logits[logits < logits.topk(top_k).values[..., -1:]] = -math.inf


def modify_logits_for_top_p_filtering(logits: Tensor, top_p: float) -> None:
    """Rule out, in place, all but the fewest tokens that have the mass `top_p`, if that lies between 0 and 1."""
    if 0 < top_p < 1:
        ranked, tokens = logits.sort(descending=True)
        logits.scatter_(-1, tokens, ranked.masked_fill(beyond_nucleus(ranked.float().softmax(-1), top_p), -math.inf))


def modify_logit_for_repetition_penalty(
    logits: Tensor, prev_output_tokens: Tensor, repetition_penalty: float = 1.0
) -> Tensor:
    """Penalise, in place, the tokens that each row has had, (B, S). Returns `logits`."""
    return logits.scatter_(1, prev_output_tokens, penalised(logits.gather(1, prev_output_tokens), repetition_penalty))


@dataclasses.dataclass
class DecodingCGCache:
    """For a loop of the caller's own: prefill with `inference_params`, and then call `run` for each token."""

    max_batch_size: int = 0
    max_seqlen: int = 0
    callables: dict[tuple[int, int], Step] = dataclasses.field(default_factory=dict)
    inference_params: Optional[InferenceParams] = None
    run: Optional[Step] = None
    device: Optional[torch.device] = None
    dtype: Optional[torch.dtype] = None
    mempool: Any = None


@torch.no_grad()
def update_graph_cache(
    model: Any,
    cache: Optional[DecodingCGCache],
    batch_size: int,
    seqlen_og: int,
    max_seqlen: int,
    decoding_seqlens: Sequence[int] = (1,),
    dtype: Optional[torch.dtype] = None,
    n_warmups: int = 2,
) -> DecodingCGCache:
    """Make `cache`, or a new one, serve this batch. Capturing runs the model, so prefill afterwards."""
    cache = DecodingCGCache() if cache is None else cache
    device, dtype, params = device_of(model), dtype or next(model.parameters()).dtype, cache.inference_params
    fits = batch_size <= cache.max_batch_size and max_seqlen <= cache.max_seqlen
    if params is None or not fits or (cache.device, cache.dtype) != (device, dtype):
        cache.callables, cache.inference_params, cache.run, params = {}, None, None, None  # frees them first
        lengths = torch.full((batch_size,), seqlen_og, dtype=torch.int32, device=device)
        caches = model.allocate_inference_cache(batch_size, max_seqlen, dtype)
        params = cache.inference_params = InferenceParams(max_seqlen, batch_size, 0, 0, caches, lengths)
        cache.device, cache.dtype, cache.max_batch_size, cache.max_seqlen = device, dtype, batch_size, max_seqlen
    steps = cache.callables
    for count in decoding_seqlens:
        if (batch_size, count) not in steps:
            steps[batch_size, count] = capture_graph(model, params, batch_size, max_seqlen, count, None, n_warmups)

    def run(input_ids: Tensor, position_ids: Tensor, seqlen: int) -> Tensor:
        shape = input_ids.shape[0], input_ids.shape[1]
        if shape not in steps:
            raise ValueError(f"input_ids: expected one of the captured shapes {list(steps)}, got {shape}")
        return steps[shape](input_ids, position_ids, seqlen)

    cache.run, params.seqlen_offset = run, 0
    return cache


@torch.no_grad()
def capture_graph(
    model: Any,
    inference_params: Any,
    batch_size: int,
    max_seqlen: int,
    decoding_seqlen: int = 1,
    mempool: Any = None,
    n_warmups: int = 2,
) -> Step:
    """A step of `decoding_seqlen` tokens, which is eager off a CUDA device. `mempool` is a hint that is not taken."""
    device, lengths = device_of(model), inference_params.lengths_per_sample
    if lengths is None:
        raise ValueError("inference_params: expected lengths_per_sample, from which a graph reads the positions")
    tokens, positions = torch.zeros(2, batch_size, decoding_seqlen, dtype=torch.int64, device=device)

    def step(seqlen: int) -> Tensor:
        offset, inference_params.seqlen_offset = inference_params.seqlen_offset, seqlen
        try:
            return last_logits(model, tokens, positions, inference_params, decoding_seqlen)
        finally:
            inference_params.seqlen_offset = offset

    captured, last = None, max_seqlen - decoding_seqlen
    if device.type == "cuda":
        lengths.fill_(last)
        for _ in range(n_warmups - 1):  # the capture runs one itself
            step(last)
        captured = capture_step(lambda: step(last), device, may_draw=True)

    @torch.no_grad()
    def run(new_input_ids: Tensor, new_position_ids: Tensor, seqlen: int) -> Tensor:
        for static, new in ((tokens, new_input_ids), (positions, new_position_ids)):
            static.copy_(new)
        lengths[:] = seqlen
        if captured is None:
            return step(seqlen)
        captured.graph.replay()
        return captured.output.clone()

    return run
