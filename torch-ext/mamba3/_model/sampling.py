"""From logits to the next token, on the device and without synchronising."""

import math
from typing import NamedTuple, Optional

import torch
from torch import Tensor

from .capture import between_captures


def penalised(logits: Tensor, penalty: float) -> Tensor:
    return torch.where(logits < 0, logits * penalty, logits / penalty)


def beyond_nucleus(weights: Tensor, top_p: float) -> Tensor:
    """Of probabilities in descending order, those that the mass `top_p` does not need."""
    return weights.cumsum(-1) - weights >= top_p


class Sampler(NamedTuple):
    top_k: int  # 0 keeps every token, and 1 is greedy
    top_p: float  # 0 and 1 keep every token
    min_p: float
    temperature: float  # 0 is greedy
    repetition_penalty: float
    generator: Optional[torch.Generator]

    def check(self) -> None:
        if not isinstance(self.top_k, int) or self.top_k < 0:
            raise ValueError(f"top_k: expected an integer that is at least 0, got {self.top_k!r}")
        for name, high in (("top_p", 1), ("min_p", 1), ("temperature", math.inf), ("repetition_penalty", math.inf)):
            value = getattr(self, name)
            if not isinstance(value, (int, float)) or not 0 <= value <= high or math.isinf(value):
                raise ValueError(f"{name}: expected a finite number from 0 to {high}, got {value!r}")
        if self.repetition_penalty == 0:
            raise ValueError("repetition_penalty: expected a number above 0, got 0")

    def draw(self, logits: Tensor, seen: Optional[Tensor]) -> Tensor:
        """A token per row of `logits`, (B, V). `seen` marks those that the repetition penalty applies to."""
        if seen is not None:
            logits = logits.float()
            logits = torch.where(seen, penalised(logits, self.repetition_penalty), logits)
        if self.top_k == 1 or self.temperature == 0:
            return logits.argmax(1)

        tokens, has_nucleus = None, 0 < self.top_p < 1
        if 0 < self.top_k < logits.shape[1]:
            logits, tokens = logits.topk(self.top_k)
        elif has_nucleus:
            logits, tokens = logits.sort(descending=True)
        logits = logits.float()
        # With the largest logit at zero, no temperature is small enough to overflow.
        shifted = (logits - logits.amax(1, keepdim=True)) / max(self.temperature, torch.finfo(logits.dtype).tiny)
        weights = shifted.softmax(1)
        if has_nucleus:
            weights = weights.masked_fill(beyond_nucleus(weights, self.top_p), 0)
        if self.min_p > 0:
            weights = weights.masked_fill(shifted < math.log(self.min_p), 0)
        with between_captures(weights.device):
            choice = torch.multinomial(weights, 1, generator=self.generator)
        return (choice if tokens is None else tokens.gather(1, choice)).squeeze(1)
