"""The loop of `Mamba3LM.generate`, and the checks of its prompts and lengths."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Optional, Union

import torch
from torch import Tensor

from .._core.checks import INDEX_DTYPES, check_dtype
from .decoder import decoder_for
from .sampling import Sampler

# Looking for the end waits for the device, so it is not done for every token.
_TOKENS_BETWEEN_LOOKS = 8

Prompts = Union[Tensor, Sequence[Union[Tensor, Sequence[int]]]]


class Generated(NamedTuple):
    sequences: Union[Tensor, list[Tensor]]
    scores: Optional[tuple[Tensor, ...]]  # (B, V) per new token: the logits that it was drawn from


class Limits(NamedTuple):
    new_tokens: list[int]  # per prompt
    eos_token_ids: list[int]
    vocab_size: int


def read_prompts(input_ids: Prompts, vocab_size: int, device: torch.device) -> list[Tensor]:
    if isinstance(input_ids, Tensor) and input_ids.dim() != 2:
        raise ValueError(f"input_ids: expected shape (B, S) or a list of prompts, got {tuple(input_ids.shape)}")
    if not isinstance(input_ids, (Tensor, list, tuple)):
        raise TypeError(f"input_ids: expected a tensor or a list of prompts, got {type(input_ids).__name__}")
    if len(input_ids) == 0:
        raise ValueError("input_ids: expected at least one prompt")
    prompts = []
    for index, given in enumerate(input_ids):
        if isinstance(given, str):
            raise TypeError(f"input_ids[{index}]: expected token ids, got text")
        prompt = torch.as_tensor(given)
        if prompt.dim() != 1 or len(prompt) == 0:
            raise ValueError(f"input_ids[{index}]: expected a row of one or more tokens, got {tuple(prompt.shape)}")
        check_dtype(f"input_ids[{index}]", prompt.dtype, INDEX_DTYPES)
        prompts.append(prompt.to(device, torch.int64))
    low, high = (int(extreme) for extreme in torch.cat(prompts).aminmax())
    if low < 0 or high >= vocab_size:
        raise ValueError(f"input_ids: expected tokens from 0 to {vocab_size - 1}, got {low if low < 0 else high}")
    return prompts


def read_limits(
    prompts: list[Tensor],
    max_length: Optional[int],
    max_new_tokens: Optional[int],
    eos_token_id: Union[int, Sequence[int], None],
    vocab_size: int,
) -> Limits:
    if (max_length is None) == (max_new_tokens is None):
        raise ValueError("give exactly one of max_length and max_new_tokens")
    name, limit = ("max_length", max_length) if max_new_tokens is None else ("max_new_tokens", max_new_tokens)
    counted = [len(prompt) if max_new_tokens is None else 0 for prompt in prompts]
    if not isinstance(limit, int) or limit < max(counted):
        hint = ", the length of the longest prompt" if max_new_tokens is None else ""
        raise ValueError(f"{name}: expected an integer that is at least {max(counted)}{hint}, got {limit!r}")
    ends = list(eos_token_id) if isinstance(eos_token_id, Sequence) else [] if eos_token_id is None else [eos_token_id]
    if not all(isinstance(end, int) and 0 <= end < vocab_size for end in ends):
        raise ValueError(f"eos_token_id: expected tokens from 0 to {vocab_size - 1}, got {eos_token_id!r}")
    return Limits([limit - count for count in counted], ends, vocab_size)


@torch.no_grad()
def continue_prompts(
    model: Any,
    prompts: list[Tensor],
    limits: Limits,
    sampler: Sampler,
    use_graph: bool,
    keep_scores: bool,
    streamer: Any,
) -> tuple[Tensor, list[int], list[Tensor]]:
    """The new tokens as (B, T), how many of each row count, and the logits. A row that has ended repeats its last."""
    device, batch, steps = prompts[0].device, len(prompts), max(limits.new_tokens)
    if steps == 0:
        return prompts[0].new_empty(batch, 0), limits.new_tokens, []
    ends = torch.tensor(limits.eos_token_ids, dtype=torch.int64, device=device)
    counts = torch.tensor(limits.new_tokens, device=device)
    seen = None if sampler.repetition_penalty == 1 else _tokens_in(prompts, model.config.padded_vocab_size)
    drawn: list[Tensor] = []
    scores = []

    with decoder_for(model, batch, use_graph) as decoder:
        for step in range(steps):
            logits = decoder.advance(model, drawn[-1]) if drawn else decoder.prefill(model, prompts)
            logits = logits[:, : limits.vocab_size]
            if keep_scores:
                scores.append(logits.clone())
            tokens = sampler.draw(logits, None if seen is None else seen[:, : limits.vocab_size])
            if limits.eos_token_ids:
                tokens = torch.where(counts > step, tokens, drawn[-1]) if drawn else tokens
                counts = torch.where((tokens.unsqueeze(1) == ends).any(1), counts.clamp_max(step + 1), counts)
            drawn.append(tokens)
            if seen is not None:
                seen.scatter_(1, tokens.unsqueeze(1), True)
            if streamer is not None:
                streamer.put(tokens.unsqueeze(1).cpu())
            is_time_to_look = streamer is not None or device.type == "cpu" or (step + 1) % _TOKENS_BETWEEN_LOOKS == 0
            if limits.eos_token_ids and is_time_to_look and counts.max() <= step + 1:
                break
    kept = counts.tolist()
    return torch.stack(drawn[: max(kept)], 1), kept, scores[: max(kept)]


def _tokens_in(prompts: list[Tensor], vocab_size: int) -> Tensor:
    return torch.stack(
        [prompt.new_zeros(vocab_size, dtype=torch.bool).index_fill(0, prompt, True) for prompt in prompts]
    )
