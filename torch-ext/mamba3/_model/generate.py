"""The loop of `generate`, and the checks of its prompts and lengths."""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Optional, Union

import torch
from torch import Tensor

from .._core.checks import INDEX_DTYPES, check_axes, check_dtype
from .._layer.tensor_parallel import prepare_to_generate
from .decoder import decoder_for, device_of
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
    vocab_size: Optional[int]  # None draws from all of the logits


class Extras(NamedTuple):
    """What a call may ask for beside its tokens."""

    cg: bool
    output_scores: bool
    streamer: Any
    teacher_outputs: Optional[Tensor]
    enable_timing: bool


def generate(
    model: Any,
    input_ids: Prompts,
    known_tokens: Optional[int],
    limit: tuple[Optional[int], Optional[int], Union[int, Sequence[int], None], Optional[int]],
    sampler: Sampler,
    extras: Extras,
) -> Generated:
    """`known_tokens` is the size of the embedding, and `limit` has the arguments of `read_limits`."""
    device, streamer, teacher = device_of(model), extras.streamer, extras.teacher_outputs
    sampler.check()
    prompts = read_prompts(input_ids, known_tokens, device)
    limits = read_limits(prompts, *limit)
    if teacher is not None:
        check_axes("teacher_outputs", teacher, "B, S")
        check_dtype("teacher_outputs", teacher.dtype, INDEX_DTYPES)
        if len(teacher) != len(prompts):
            raise ValueError(f"teacher_outputs: expected a row for each of {len(prompts)} prompts, got {len(teacher)}")
        teacher = teacher.to(device, torch.int64) if teacher.numel() > 0 else None
        if teacher is not None:
            _check_tokens("teacher_outputs", teacher, known_tokens)
    if streamer is not None:
        if len({len(prompt) for prompt in prompts}) > 1:
            raise ValueError("streamer: expected prompts of one length")
        streamer.put(torch.stack(prompts).cpu())

    can_capture = prepare_to_generate(model, sampler.generator, device) and device.type == "cuda"
    extras = extras._replace(cg=bool(extras.cg) and can_capture, teacher_outputs=teacher)
    start = time.perf_counter()
    new, counts, scores = continue_prompts(model, prompts, limits, sampler, extras)
    if streamer is not None:
        streamer.end()
    if extras.enable_timing:  # reading the counts has waited for the device
        print(f"Prompt processing + decoding time: {1e3 * (time.perf_counter() - start):.0f}ms")
    sequences: Union[Tensor, list[Tensor]]
    if isinstance(input_ids, Tensor):
        sequences = torch.cat([torch.stack(prompts), new], 1)
    else:
        sequences = [torch.cat([prompt, row[:count]]) for prompt, row, count in zip(prompts, new, counts)]
    return Generated(sequences, tuple(scores) if extras.output_scores else None)


def _check_tokens(name: str, tokens: Tensor, vocab_size: Optional[int]) -> None:
    if vocab_size is not None:
        low, high = (int(extreme) for extreme in tokens.aminmax())
        if low < 0 or high >= vocab_size:
            raise ValueError(f"{name}: expected tokens from 0 to {vocab_size - 1}, got {low if low < 0 else high}")


def read_prompts(input_ids: Prompts, vocab_size: Optional[int], device: torch.device) -> list[Tensor]:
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
    _check_tokens("input_ids", torch.cat(prompts), vocab_size)
    return prompts


def read_limits(
    prompts: list[Tensor],
    max_length: Optional[int],
    max_new_tokens: Optional[int],
    eos_token_id: Union[int, Sequence[int], None],
    vocab_size: Optional[int],
) -> Limits:
    if (max_length is None) == (max_new_tokens is None):
        raise ValueError("give exactly one of max_length and max_new_tokens")
    name, limit = ("max_length", max_length) if max_new_tokens is None else ("max_new_tokens", max_new_tokens)
    counted = [len(prompt) if max_new_tokens is None else 0 for prompt in prompts]
    if not isinstance(limit, int) or limit < max(counted):
        hint = ", the length of the longest prompt" if max_new_tokens is None else ""
        raise ValueError(f"{name}: expected an integer that is at least {max(counted)}{hint}, got {limit!r}")
    ends = list(eos_token_id) if isinstance(eos_token_id, Sequence) else [] if eos_token_id is None else [eos_token_id]
    highest = math.inf if vocab_size is None else vocab_size - 1
    if not all(isinstance(end, int) and 0 <= end <= highest for end in ends):
        raise ValueError(f"eos_token_id: expected tokens from 0 to {highest}, got {eos_token_id!r}")
    return Limits([limit - count for count in counted], ends, vocab_size)


@torch.no_grad()
def continue_prompts(
    model: Any,
    prompts: list[Tensor],
    limits: Limits,
    sampler: Sampler,
    extras: Extras,
) -> tuple[Tensor, list[int], list[Tensor]]:
    """The new tokens as (B, T), how many of each row count, and the logits. A row that has ended repeats its last."""
    device, batch, steps = prompts[0].device, len(prompts), max(limits.new_tokens)
    if steps == 0:
        return prompts[0].new_empty(batch, 0), limits.new_tokens, []
    ends = torch.tensor(limits.eos_token_ids, dtype=torch.int64, device=device)
    counts = torch.tensor(limits.new_tokens, device=device)
    streamer, teacher, seen = extras.streamer, extras.teacher_outputs, None
    places = None if teacher is None else torch.tensor([[len(prompt)] for prompt in prompts], device=device)
    drawn: list[Tensor] = []
    scores = []

    with decoder_for(model, batch, max(map(len, prompts)) + steps, extras.cg) as decoder:
        for step in range(steps):
            logits = decoder.advance(model, drawn[-1]) if drawn else decoder.prefill(model, prompts)
            if step == 0 and sampler.repetition_penalty != 1:
                seen = _tokens_in(prompts, logits.shape[1])
            logits = logits[:, : limits.vocab_size]
            if extras.output_scores:
                scores.append(logits.clone())
            tokens = sampler.draw(logits, None if seen is None else seen[:, : limits.vocab_size])
            if teacher is not None and places is not None:
                taught = teacher.gather(1, (places + step).clamp_max(teacher.shape[1] - 1))
                tokens = torch.where(places[:, 0] + step < teacher.shape[1], taught[:, 0], tokens)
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
