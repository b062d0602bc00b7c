"""`Call`: the one checked value that every path takes, and how its tensors cross into an operator."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from .._core.checks import INDEX_DTYPES, check_chunk_size, check_tensor, check_untransformed, check_written
from .._core.device import allows_tf32
from .._state import State
from .inputs import Inputs
from .plan import choose_path
from .ring import Ring
from .sizes import Sizes, check_state

INPUT_COUNT = len(Inputs._fields)
STATE_COUNT = len(State._fields)


class Call(NamedTuple):
    inputs: Any  # `Inputs`; on the layer's kernels, the projection and the layer's parameters
    options: Any  # `Options`; on the layer's kernels, the layer's settings
    sizes: Sizes
    cu_seqlens: Optional[Tensor]
    state: Optional[State]  # the initial state, or the pool of `prefill` and `step`
    chunk_size: Optional[int]
    path: str
    tf32: bool  # the kernels may round float32 operands to TF32
    batch_invariant: bool = False

    def fields(self) -> list[Optional[Tensor]]:
        """Everything that has a gradient."""
        return [*self.inputs, *(self.state or ())]


class Targets(NamedTuple):
    """What a step writes and where, with the axes that its caller gave."""

    state: Sequence[Tensor]
    y: Tensor
    slots: Optional[Tensor]
    out_slots: Optional[Tensor]
    seed: Optional[Tensor]
    cu_seqlens: Optional[Tensor]
    ring: Optional[Ring]
    positions: Optional[Tensor]

    def arguments(self) -> tuple[Any, ...]:
        """As the step's operators take them."""
        state, y, slots, out_slots, seed, cu_seqlens, ring, positions = self
        if ring is not None:
            return *state, y, slots, out_slots, seed, cu_seqlens, ring.entries, positions, ring.window, ring.draft
        return *state, y, slots, out_slots, seed, cu_seqlens


class PrefillTargets(NamedTuple):
    """Which rows of the pool a prefill reads and writes, and the tensor that receives y, if one does."""

    slots: Optional[Tensor] = None
    has_state: Optional[Tensor] = None
    out_slots: Optional[Tensor] = None
    y: Optional[Tensor] = None


def make_call(
    op: str,
    inputs: Sequence[Optional[Tensor]],
    options: Any,
    sizes: Sizes,
    cu_seqlens: Optional[Tensor],
    state: Any,
    chunk_size: Optional[int],
    path: Optional[str],
    batch_invariant: bool = False,
) -> Call:
    """Check the state and choose the path for "forward", "backward", "prefill" or "step"."""
    check_chunk_size(chunk_size)
    if op in ("prefill", "step"):
        state = check_state("state", state, sizes, is_pool=True)
        check_untransformed(op, *inputs, *state)
        for name, part in zip(State._fields, state):
            check_written(f"state.{name}", part)
    elif state is not None:
        state = check_state("initial_state", state, sizes)
    path = choose_path("forward" if op == "prefill" else op, sizes, path)
    if op == "step" and (sizes.sequences == 0 or sizes.seqlen == 0):
        path = "torch"  # a draft of no tokens still moves its state to `out_slots`
    tf32 = sizes.dtype == torch.float32 and allows_tf32()
    return Call(inputs, options, sizes, cu_seqlens, state, chunk_size, path, tf32, bool(batch_invariant))


def check_prefill_indices(call: Call, targets: PrefillTargets) -> None:
    device, per_sequence = call.sizes.device, ("n,", (call.sizes.sequences,))
    if targets.has_state is not None:
        check_tensor("has_state", targets.has_state, (torch.bool,), device, per_sequence)
    if targets.out_slots is not None:
        check_tensor("out_slots", targets.out_slots, INDEX_DTYPES, device, per_sequence)
    check_slots(call, targets.slots)


def check_slots(call: Call, slots: Optional[Tensor]) -> None:
    assert call.state is not None
    rows, sequences, device = call.state.ssm.shape[0], call.sizes.sequences, call.sizes.device
    if slots is not None:
        check_tensor("slots", slots, INDEX_DTYPES, device, ("n,", (sequences,)))
    elif rows != sequences:
        raise ValueError(f"state: expected {sequences} rows, one per sequence, or `slots`, got {rows}")


def pack(fields: Sequence[Optional[Tensor]]) -> tuple[list[Tensor], int]:
    """An operator takes a list of the fields that were given, and a bit mask that says which they are."""
    return [field for field in fields if field is not None], mask_of([field is not None for field in fields])


def unpack(tensors: Sequence[Tensor], present: int) -> tuple[Inputs, Optional[State]]:
    fields = spread(tensors, present, INPUT_COUNT + STATE_COUNT)
    return Inputs(*fields[:INPUT_COUNT]), State(*fields[INPUT_COUNT:]) if present >> INPUT_COUNT else None


def mask_of(flags: Sequence[Any]) -> int:
    return sum([1 << index for index, flag in enumerate(flags) if flag])


def spread(values: Sequence[Any], mask: int, count: int) -> list[Any]:
    """`count` fields: the values where the mask has a bit, and None elsewhere."""
    remaining = iter(values)
    return [next(remaining) if mask >> index & 1 else None for index in range(count)]
