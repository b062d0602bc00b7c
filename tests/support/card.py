"""Watching a card: stray writes, synchronisation and peak memory."""

import contextlib
import gc

import torch


@contextlib.contextmanager
def poisoned_memory(device):
    """Leave NaNs in the memory that the allocator hands out next, between guard blocks that must stay intact."""
    if device == "cpu":
        yield
        return
    sizes = [2**12] * 64 + [2**16] * 32 + [2**19] * 16 + [2**23] * 8
    # All bits set is NaN in every floating-point format.
    guards = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in sizes][::2]
    yield
    assert torch.cat(guards).min() == 255, "memory outside the buffers was overwritten"


def capture(function):
    """Record `function` in a CUDA graph, which fails if it synchronises. Returns the graph and its results."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        results = function()
    return graph, results


def peak_bytes(function):
    """The most device memory that `function` holds at once, its results included."""
    gc.collect()  # or tensors that earlier tests left in cycles may be freed meanwhile, and hide as much
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    function()
    return torch.cuda.max_memory_allocated() - before
