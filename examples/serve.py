"""Continuous batching on a whole model, greedily, with every request then checked against `generate`.

Requests join and leave a pool of states. An iteration is one pass over the weights, for the drafts of the running
requests and as much of the waiting prompts as fits. Prompts that begin alike share their states, and a rejected draft
is rolled back through the ring. On a card, an iteration without prompts is one CUDA graph.
"""

import argparse
import sys
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Callable, Optional

import torch
from demo import DEVICE, ON_GPU, m3
from torch import Tensor

DRAFT = 4  # tokens in a step: the last one drawn, and up to three guesses


@dataclass
class Request:
    tokens: list[int]  # the prompt, and then what is generated
    new_tokens: int
    slot: int = -1  # its own row of the pool
    row: int = -1  # where its state is: in its slot or, during the prompt, in the prefix cache
    done: int = 0  # tokens that the state has taken in

    def __post_init__(self) -> None:
        self.prompt = len(self.tokens)
        if self.prompt == 0:
            raise ValueError("a request needs a prompt")

    def remaining(self) -> int:
        return self.prompt + self.new_tokens - len(self.tokens)

    def draft(self) -> list[int]:
        """Guess that the last token is followed by what followed it the time before."""
        *earlier, last = self.tokens
        start = next((index + 1 for index in reversed(range(len(earlier))) if earlier[index] == last), len(self.tokens))
        return [last, *self.tokens[start : start + min(DRAFT, self.remaining()) - 1]]


class PrefixCache:
    """Rows of the pool that hold the state after some prefix. The least recently used gives way."""

    def __init__(self, rows: range, block: int) -> None:
        self.block = block
        self.prefixes: OrderedDict[int, tuple[int, ...]] = OrderedDict.fromkeys(rows, ())

    def find(self, prompt: list[int]) -> tuple[int, int]:
        """The length and the row of the longest prefix that leaves a token to get logits from."""
        fits = [(len(x), row) for row, x in self.prefixes.items() if x and x == tuple(prompt[:-1][: len(x)])]
        length, row = max(fits, default=(0, -1))
        if length:
            self.prefixes.move_to_end(row)
        return length, row

    def take_row(self, in_use: set[int]) -> Optional[int]:
        row = next((row for row in self.prefixes if row not in in_use), None)
        if row is not None:
            self.prefixes[row] = ()  # until the state is there
            self.prefixes.move_to_end(row)
        return row


@dataclass
class Chunk:
    request: Request
    end: int
    out_row: int


class Server:
    def __init__(self, model: Any, slots: int = 4, cached: int = 4, budget: int = 96, block: int = 32) -> None:
        """`cached` prefixes are kept, of multiples of `block` tokens. An iteration takes `budget` tokens of prompts."""
        self.model, self.slots, self.budget, self.device = model, slots, budget, model.lm_head.weight.device
        self.cache = model.allocate_inference_cache(slots + cached)
        self.ring = model.allocate_ring(self.cache, draft=DRAFT)
        self.prefixes = PrefixCache(range(slots, slots + cached), block)
        self.counts: Counter[str] = Counter()
        self.inputs = torch.tensor(self.decode_inputs([], []), device=self.device)
        self.decode = captured(self.step) if self.device.type == "cuda" else self.step

    def decode_inputs(self, requests: list[Request], drafts: list[list[int]]) -> list[int]:
        """All that a step reads, at fixed sizes and end to end, so that one copy brings it to the device."""
        spare, tokens = self.slots - len(requests), [token for draft in drafts for token in draft]
        return [
            *tokens,
            *[0] * (self.slots * DRAFT - len(tokens)),
            *accumulate([0, *map(len, drafts), *[0] * spare]),
            *[request.slot for request in requests],
            *[-1] * spare,
            *[request.done - request.prompt for request in requests],
            *[0] * spare,
        ]

    def decode_tensors(self) -> tuple[Tensor, ...]:
        return self.inputs.split([self.slots * DRAFT, self.slots + 1, self.slots, self.slots])

    def best(self, logits: Tensor) -> Tensor:
        return logits[:, : self.model.config.vocab_size].argmax(1)

    def step(self) -> Tensor:
        tokens, bounds, slots, positions = self.decode_tensors()
        return self.best(
            self.model.step(tokens, self.cache, slots, cu_seqlens=bounds, ring=self.ring, positions=positions)
        )

    def step_and_prefill(self, chunks: list[Chunk], drafted: int) -> tuple[Tensor, Tensor]:
        def tensor(values: list[Any]) -> Tensor:
            return torch.tensor(values, device=self.device)

        pieces = [chunk.request.tokens[chunk.request.done : chunk.end] for chunk in chunks]
        prompts = m3.Prompts(
            cu_seqlens=tensor([0, *accumulate(map(len, pieces))]),
            slots=tensor([chunk.request.row for chunk in chunks]),
            has_state=tensor([chunk.request.done > 0 for chunk in chunks]),  # so a freed slot needs no clearing
            out_slots=tensor([chunk.out_row for chunk in chunks]),
        )
        tokens, bounds, slots, positions = self.decode_tensors()
        tokens = torch.cat([tokens[:drafted], tensor([token for piece in pieces for token in piece])])
        decodes = m3.Decodes(slots, cu_seqlens=bounds, tokens=drafted)
        logits = self.model.advance(tokens, self.cache, decodes, prompts, ring=self.ring, positions=positions)
        return self.best(logits[0]), self.best(logits[1])

    def plan_chunks(self, prompting: list[Request]) -> list[Chunk]:
        """A chunk that ends with a block stores its state in the prefix cache, and the next one reads it there."""
        chunks, left, block = [], self.budget, self.prefixes.block
        for request in prompting:
            length, row = self.prefixes.find(request.tokens)
            if length > request.done:
                self.counts["prompt tokens from the cache"] += length - request.done
                request.done, request.row = length, row
        in_use = {request.row for request in prompting}
        for request in prompting:
            if left == 0:
                break
            end = min(request.prompt, request.done + left)
            aligned = min(end, request.prompt - 1) // block * block
            spare = self.prefixes.take_row(in_use) if aligned > request.done else None
            chunks.append(Chunk(request, end, request.slot) if spare is None else Chunk(request, aligned, spare))
            in_use.add(chunks[-1].out_row)
            left -= chunks[-1].end - request.done
        return chunks

    def iterate(self, running: list[Request]) -> None:
        decoding = [request for request in running if request.done >= request.prompt]
        drafts = [request.draft() for request in decoding]
        chunks = self.plan_chunks([request for request in running if request.done < request.prompt])
        self.inputs.copy_(torch.tensor(self.decode_inputs(decoding, drafts)))
        self.counts["mixed iterations" if chunks and decoding else "other iterations"] += 1
        if chunks:
            after_drafts, after_chunks = self.step_and_prefill(chunks, sum(map(len, drafts)))
            for chunk, token in zip(chunks, after_chunks.tolist()):
                self.finish_chunk(chunk, token)
        else:
            after_drafts = self.decode()
        best = iter(after_drafts.tolist())
        for request, draft in zip(decoding, drafts):
            self.verify(request, draft[1:], [next(best) for _ in draft])

    def finish_chunk(self, chunk: Chunk, token: int) -> None:
        request = chunk.request
        request.done, request.row = chunk.end, chunk.out_row
        if request.row != request.slot:
            self.prefixes.prefixes[request.row] = tuple(request.tokens[: request.done])
        if request.done == request.prompt:
            request.tokens.append(token)

    def verify(self, request: Request, guesses: list[int], best: list[int]) -> None:
        """The ring forgets the tokens that `done` does not count."""
        right = next((index for index, guess in enumerate(guesses) if guess != best[index]), len(guesses))
        request.tokens += best[: right + 1]
        request.done += right + 1
        self.counts.update({"guesses accepted": right, "guesses rejected": len(guesses) - right})

    def serve(self, requests: list[Request]) -> None:
        waiting = deque(request for request in requests if request.remaining() > 0)
        running: list[Request] = []
        while waiting or running:
            for slot in sorted(set(range(self.slots)) - {request.slot for request in running})[: len(waiting)]:
                running.append(waiting.popleft())
                running[-1].slot = running[-1].row = slot
            self.iterate(running)
            running = [request for request in running if request.remaining() > 0]


def captured(work: Callable[[], Tensor]) -> Callable[[], Tensor]:
    work()  # loads the kernels, which a capture may not do
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def shortfall(model: Any, request: Request) -> float:
    """How far below `generate`'s best logit any served token lies, in standard deviations. Rounding can flip a tie."""
    tokens = torch.tensor([request.tokens])
    options = {"teacher_outputs": tokens, "return_dict_in_generate": True, "output_scores": True}
    scores = torch.cat(model.generate(tokens[:, : request.prompt], tokens.shape[1], **options).scores).float().cpu()
    return ((scores.amax(1) - scores.gather(1, tokens[:, request.prompt :].T)[:, 0]) / scores.std(1)).max().item()


def random_requests(vocab_size: int) -> list[Request]:
    """Most begin with some of one system prompt."""
    system = torch.randint(vocab_size, (100,)).tolist()
    lengths = [(100, 50, 6), (0, 7, 24), (70, 3, 3), (0, 1, 12), (100, 90, 5), (40, 9, 14), (96, 0, 1), (100, 4, 9)]
    return [Request(system[:shared] + torch.randint(vocab_size, (own,)).tolist(), new) for shared, own, new in lengths]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "checkpoint", nargs="?", help="a folder or a Hub id; by default, a small model with random weights"
    )
    checkpoint = parser.parse_args().checkpoint
    torch.manual_seed(0)
    dtype, tolerance = (torch.bfloat16, 0.1) if ON_GPU else (torch.float32, 1e-3)
    if checkpoint is None:
        sizes = {"d_model": 64, "d_intermediate": 128, "n_layer": 2, "vocab_size": 8, "tie_embeddings": False}
        model = m3.Mamba3LM({**sizes, "ssm_cfg": {"layer": "Mamba3", "d_state": 64}}, device=DEVICE, dtype=dtype)
    else:
        model = m3.Mamba3LM.from_pretrained(checkpoint, DEVICE, dtype)
    requests, server = random_requests(model.config.vocab_size), Server(model)
    server.serve(requests)
    print(f"Served {len(requests)} requests from {server.slots} slots on {DEVICE}:")
    for name, count in sorted(server.counts.items()):
        print(f"{count:6} {name}")
    shortfalls = [shortfall(model, request) for request in requests]
    if not all(each <= tolerance for each in shortfalls):
        sys.exit(f"Some tokens are not those of `generate`: their logits fall short by {shortfalls}.")
    print("Every token is one that `generate` ranks first, up to rounding.")


if __name__ == "__main__":
    main()
