"""Measuring GPU time and memory, and the card's own ceilings."""

import functools
import statistics
import time
from typing import Callable, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Work = Callable[[], object]

REST_SECONDS = 2  # a large product takes the card to its power limit, and the clock is slow to come back


class Ceilings(NamedTuple):
    bytes_per_us: float
    flops_per_us: float


def graph_us(work: Work, calls: int = 3, samples: int = 11) -> float:
    """The median time of one call, replayed from a CUDA graph so that the host plays no part."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(calls):
            work()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
    # Each mark follows a replay, so the queue is never empty while the clock runs.
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in zip(marks, marks[1:])) / calls


def kernels_us(work: Work, calls: int = 5) -> float:
    """The summed time of one call's kernels, for work that synchronises and so cannot be put in a graph."""
    work()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
    return sum(event.device_time_total for event in trace.events() if event.device_type == DeviceType.CUDA) / calls


def memory_bytes(work: Work) -> tuple[int, int]:
    """How much memory the result of `work` keeps alive, and the most that was in use meanwhile."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = work()
    held = torch.cuda.memory_allocated() - before
    del result
    return held, torch.cuda.max_memory_allocated() - before


@functools.cache
def measure_ceilings() -> Ceilings:
    """What this card reaches on a large copy and on a large bfloat16 matrix product."""
    source = torch.randn(2**28, device="cuda")
    destination = torch.empty_like(source)
    side = 8192
    matrix = torch.randn(side, side, device="cuda", dtype=torch.bfloat16)
    ceilings = Ceilings(
        bytes_per_us=2 * source.nbytes / graph_us(lambda: torch.neg(source, out=destination)),
        flops_per_us=2 * side**3 / graph_us(lambda: matrix @ matrix),
    )
    print(f"Measured {ceilings.bytes_per_us / 1e6:.2f} TB/s and {ceilings.flops_per_us / 1e6:.0f} bfloat16 TFLOP/s.")
    time.sleep(REST_SECONDS)
    return ceilings
