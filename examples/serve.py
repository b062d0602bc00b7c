"""Continuous batching: requests join and leave a pool of states, prompts are prefilled in chunks, and one captured
graph decodes whichever requests are running. Each request's output is then checked against a run of its own.

A request brings its tokens' inputs with it, where a model would compute them from its last output.
"""

import sys
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Callable

import torch
from demo import D_STATE, DEVICE, DTYPE, HEADDIM, NUM_ANGLES, ON_GPU, TOKEN_AXIS, Call, m3, random_call
from torch import Tensor

NHEADS, RANK = 8, 4
SLOTS = 4  # rows of the pool, and of the decode batch
PREFILL_BUDGET = 96  # prompt tokens per iteration
TOLERANCE = 5e-3


@dataclass
class Request:
    inputs: Call  # a batch of one: the prompt, then the tokens to decode
    prompt: int
    slot: int = -1
    done: int = 0
    outputs: list[Tensor] = field(default_factory=list)

    def next_tokens(self, count: int) -> Call:
        return {name: x.narrow(TOKEN_AXIS[name], self.done, count) for name, x in self.inputs.items()}

    def receive(self, y: Tensor) -> None:
        self.outputs.append(y.clone())
        self.done += y.shape[1]


def split(call: Call) -> tuple[Call, Call]:
    """The inputs that belong to tokens, and the layer's parameters."""
    call = {name: x.to(DEVICE) for name, x in call.items()}
    return {name: call.pop(name) for name in TOKEN_AXIS}, call


def captured(work: Callable[[], object]) -> Callable[[], object]:
    if not ON_GPU:
        return work
    work()  # loads the kernel, which a capture may not do
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


class Server:
    def __init__(self) -> None:
        self.batch, self.parameters = split(random_call(SLOTS, 1, NHEADS, RANK))
        sizes = {"nheads": NHEADS, "headdim": HEADDIM, "d_state": D_STATE, "num_angles": NUM_ANGLES}
        self.pool = m3.allocate_state(SLOTS, **sizes, mimo_rank=RANK, dtype=DTYPE, device=DEVICE)
        self.slots = torch.full((SLOTS,), -1, dtype=torch.int32, device=DEVICE)
        self.y = torch.empty_like(self.batch["v"])
        self.replay = captured(
            lambda: m3.step(**self.batch, **self.parameters, state=self.pool, slots=self.slots, out=self.y)
        )

    def prefill(self, requests: list[Request]) -> None:
        """Pack as much of the prompts as the budget allows. A freed slot needs no clearing: `has_state` sees to it."""
        counts: list[int] = []
        for request in requests:
            counts.append(min(request.prompt - request.done, PREFILL_BUDGET - sum(counts)))
        chunks = [request.next_tokens(count) for request, count in zip(requests, counts)]
        y = m3.prefill(
            **{name: torch.cat([chunk[name] for chunk in chunks], axis) for name, axis in TOKEN_AXIS.items()},
            **self.parameters,
            state=self.pool,
            slots=torch.tensor([request.slot for request in requests], device=DEVICE),
            has_state=torch.tensor([request.done > 0 for request in requests], device=DEVICE),
            cu_seqlens=torch.tensor([0, *accumulate(counts)], device=DEVICE),
        )
        for request, piece in zip(requests, y.split(counts, 1)):
            request.receive(piece)

    def decode(self, requests: list[Request]) -> None:
        """Fill in the graph's buffers. Rows that are left over become padding, whatever they hold."""
        self.slots.copy_(torch.tensor([request.slot for request in requests] + [-1] * (SLOTS - len(requests))))
        for row, request in enumerate(requests):
            for name, x in request.next_tokens(1).items():
                self.batch[name][row] = x[0]
        self.replay()
        for request, y in zip(requests, self.y):
            request.receive(y[None])

    def serve(self, requests: list[Request]) -> int:
        """Returns the number of iterations."""
        waiting, iterations = deque(requests), 0
        running: list[Request] = []
        while waiting or running:
            for slot in set(range(SLOTS)) - {request.slot for request in running}:
                if waiting:
                    running.append(waiting.popleft())
                    running[-1].slot = slot
            prompting = [request for request in running if request.done < request.prompt]
            decoding = [request for request in running if request.done >= request.prompt]
            if prompting:
                self.prefill(prompting)
            if decoding:
                self.decode(decoding)
            running = [request for request in running if request.done < request.inputs["v"].shape[1]]
            iterations += 1
        return iterations


def main() -> None:
    torch.manual_seed(0)
    lengths = [(150, 6), (7, 20), (64, 3), (1, 9), (201, 5), (33, 12), (96, 1), (18, 7)]
    requests = [Request(split(random_call(1, prompt + new, NHEADS, RANK))[0], prompt) for prompt, new in lengths]
    server = Server()
    print(f"Served {len(requests)} requests from {SLOTS} slots in {server.serve(requests)} iterations on {DEVICE}.")

    errors = []
    for request, (prompt, new) in zip(requests, lengths):
        got, want = torch.cat(request.outputs, 1), m3.reference(**request.inputs, **server.parameters)
        pairs = zip(got.split([prompt, new], 1), want.split([prompt, new], 1))
        errors += [((ours - exact).norm() / exact.norm()).item() for ours, exact in pairs]
        print(f"  slot {request.slot}: {prompt:3} prefilled, error {errors[-2]:.1e}; {new:2} decoded, {errors[-1]:.1e}")
    if not all(error <= TOLERANCE for error in errors):
        sys.exit(f"An error is above {TOLERANCE}.")


if __name__ == "__main__":
    main()
