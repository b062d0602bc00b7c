"""Computing a cheap tensor again in the backward, so that the ops that read it need not keep it.

`torch.utils.checkpoint` could do so only by running those ops again too, and one of them is the scan.
"""

import contextlib
from collections.abc import Iterable
from typing import Any, Callable, Optional, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from . import internals

Result = TypeVar("Result")


class Keeping:
    """Leaves it to each op what it keeps."""

    def shared(self, x: Tensor) -> Tensor:
        """x, which is kept once however many views of it are needed."""
        return x

    def recomputed(self, function: Callable[..., Result], *inputs: Optional[Tensor]) -> Result:
        """`function(*inputs)`: a tensor or a tuple of them, from no other tensors, with the same bits every time."""
        return function(*inputs)


def with_recomputation(run: Callable[[Keeping], Result], inputs: Iterable[Any]) -> Result:
    """`run(keeping)`, where ops keep a way to compute what came from `keeping.recomputed`, instead of its values."""
    if not torch.is_grad_enabled() or not any([isinstance(x, Tensor) and x.requires_grad for x in inputs]):  # noqa: C419
        return run(Keeping())
    if torch.compiler.is_dynamo_compiling():
        return run(_Compiled())
    if not internals.saved_tensor_hooks_work():
        return run(Keeping())
    keeping = _Eager()
    try:
        with torch.autograd.graph.saved_tensors_hooks(keeping.pack, _unpack):
            return run(keeping)
    finally:
        keeping.sources.clear()  # the graph holds on to the hooks


class _Compiled(Keeping):
    def recomputed(self, function: Callable[..., Result], *inputs: Optional[Tensor]) -> Result:
        # The compiler does not keep the outputs of a checkpoint, though it may choose to keep views of them.
        return checkpoint(function, *inputs, use_reentrant=False)


Getter = Callable[[], Tensor]


def _unpack(get: Getter) -> Tensor:
    return get()


class _Source:
    """Produces its tensors once in a backward, and holds them until every reader has had them."""

    def __init__(self, produce: Callable[[], tuple[Tensor, ...]]) -> None:
        self.produce, self.readers, self.waiting = produce, 0, 0
        self.held: Optional[tuple[Tensor, ...]] = None

    def reader(self, index: int, whole: Tensor, view: Tensor) -> Getter:
        self.readers += 1
        strides, geometry, offset = whole.stride(), (view.shape, view.stride()), view.storage_offset()

        def get() -> Tensor:
            tensors = self.held
            if tensors is None:
                tensors, self.waiting = self.produce(), self.readers
            self.waiting -= 1
            self.held = tensors if self.waiting > 0 else None
            x = tensors[index]
            if x.stride() != strides:  # a hook that offloads may hand it back in another layout
                x = x.new_empty_strided(x.shape, strides).copy_(x)
            return x.as_strided(*geometry, x.storage_offset() + offset)

        return get


class _Eager(Keeping):
    def __init__(self) -> None:
        self.outer_hooks = internals.current_saved_tensor_hooks()  # ours hide them
        self.sources: dict[torch.UntypedStorage, tuple[_Source, int, Tensor]] = {}

    def shared(self, x: Tensor) -> Tensor:
        if _fills_its_storage(x):
            get = self.pack(x)
            self.sources[x.untyped_storage()] = (_Source(lambda: (get(),)), 0, x)
        return x

    def recomputed(self, function: Callable[..., Result], *inputs: Optional[Tensor]) -> Result:
        result = function(*inputs)
        outputs = _as_tuple(result)
        getters = [None if x is None else self.pack(x) for x in inputs]
        autocast = _present_autocast(outputs[0].device.type)

        def produce() -> tuple[Tensor, ...]:
            with torch.no_grad(), autocast():
                return _as_tuple(function(*[None if get is None else get() for get in getters]))

        source = _Source(produce)
        for index, x in enumerate(outputs):
            if _fills_its_storage(x):
                self.sources[x.untyped_storage()] = (source, index, x)
        return result

    def pack(self, x: Tensor) -> Getter:
        if x.untyped_storage() in self.sources:
            source, index, whole = self.sources[x.untyped_storage()]
            if x.dtype == whole.dtype:
                return source.reader(index, whole, x)
        if self.outer_hooks is not None:
            pack, unpack = self.outer_hooks
            packed = pack(x)
            return lambda: unpack(packed)

        # Autograd does not check the version of a tensor that hooks have handled.
        kept, version = x.detach(), internals.version_of(x)

        def get() -> Tensor:
            if internals.version_of(kept) != version:
                raise RuntimeError(
                    f"mamba3: a tensor of shape {tuple(kept.shape)} that the backward needs has been modified by an "
                    "inplace operation since the forward"
                )
            return kept

        return get


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def _fills_its_storage(x: Tensor) -> bool:
    """Whether any tensor on the same storage is a view of x."""
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape)):
        if size > 1 and stride != reach:
            return False
        reach *= size
    return reach > 0 and reach * x.element_size() == x.untyped_storage().nbytes()


def _present_autocast(device: str) -> Callable[[], Any]:
    if not torch.amp.is_autocast_available(device):
        return contextlib.nullcontext
    dtype, is_enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    return lambda: torch.autocast(device, dtype, is_enabled, cache_enabled=False)
