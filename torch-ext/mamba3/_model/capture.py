"""Capturing a CUDA graph while other threads use the card.

`torch.cuda.graph` does not serve. It synchronises the device, which ends another thread's capture. And before torch
2.13 it takes over the device's default generator: nobody else can draw from that or replay a graph until the capture
ends, or ever again if it fails.
"""

import contextlib
import gc
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple, Optional

import torch
from torch import Tensor

from .._core.internals import stop_allocating_to_pool

_IS_CAPTURE_ISOLATED = torch.__version__ >= "2.13"  # which compares as a version
_capturing = threading.RLock()
_streams: list[torch.cuda.Stream] = []
_stream_of: "weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, torch.cuda.Stream]" = weakref.WeakKeyDictionary()


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    output: Tensor  # each replay overwrites it


def between_captures(device: torch.device) -> Any:
    """A context for work that may draw from the device's default generator."""
    return _capturing if device.type == "cuda" else contextlib.nullcontext()


def capture(
    function: Callable[[], Tensor], device: torch.device, may_draw: bool, beside: Optional[Captured] = None
) -> Optional[Captured]:
    """Run `function` once and then capture it. If only the capture fails, warn and return None.

    A graph shares the memory of the one that it is `beside`. So a replay of either overwrites the output of both, and
    neither may be replayed once the other is gone or has failed.
    """
    with _capturing, torch.cuda.device(device):
        graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        stream = _stream_of[graph] = _unused_stream(caller.device) if beside is None else _stream_of[beside.graph]
        pool = torch.cuda.graph_pool_handle() if beside is None else beside.graph.pool()
        stream.wait_stream(caller)
        with torch.cuda.stream(stream), contextlib.ExitStack() as afterwards:
            afterwards.callback(caller.wait_stream, stream)
            function()  # libraries set themselves up on the first call
            torch.cuda.empty_cache()  # a capture cannot, and only this returns the memory of earlier graphs
            try:
                return Captured(graph, _record(graph, pool, function, caller.device, may_draw))
            except RuntimeError as error:
                cause = str(error.__context__ or error).partition("\n")[0]
    warnings.warn(
        "mamba3: generate runs without a CUDA graph, because capturing one failed. A hook or another thread may have "
        f"synchronised the device; cg=False skips the attempt. The error was: {cause}",
        RuntimeWarning,
        stacklevel=1,  # from here, so that it is shown once
    )
    return None


def _unused_stream(device: torch.device) -> torch.cuda.Stream:
    """Graphs of one stream would share its cuBLAS workspace, which torch frees with the first of them."""
    taken = list(_stream_of.values())
    for stream in _streams:
        if stream.device == device and not any(stream is other for other in taken):
            return stream
    # torch hands out 32 streams of each priority in turn, and the work of a thread that had this one would be captured.
    _streams.append(torch.cuda.Stream(device, priority=-1))
    return _streams[-1]


def _record(
    graph: torch.cuda.CUDAGraph, pool: Any, function: Callable[[], Tensor], device: torch.device, may_draw: bool
) -> Tensor:
    with _without_garbage_collection(), contextlib.ExitStack() as generator:
        if not _IS_CAPTURE_ISOLATED:
            generator.enter_context(_stand_in_generator(device))
        try:
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                if not may_draw:
                    generator.close()
                return function()
            finally:
                graph.capture_end()
        except RuntimeError:
            if not _IS_CAPTURE_ISOLATED:  # or the allocator would never free its cache again
                stop_allocating_to_pool(device, pool)
            raise


@contextlib.contextmanager
def _stand_in_generator(device: torch.device) -> Iterator[None]:
    """A capture that begins in here takes over a state of its own, and the graph's replays advance only that."""
    default = torch.cuda.default_generators[device.index]
    own, stand_in = default.graphsafe_get_state(), default.clone_state()
    stand_in.manual_seed(hash((own.initial_seed(), own.get_offset())) % 2**63)  # or the two would repeat each other
    default.graphsafe_set_state(stand_in)
    try:
        yield
    finally:
        default.graphsafe_set_state(own)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Destroying another graph, as the collector might, ends a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
