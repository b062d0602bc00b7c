"""How inputs cross into an operator: a list of those that were given, and a bit mask that says which they are."""

from collections.abc import Sequence
from typing import Any, Optional

from torch import Tensor

from .._state import State, allocate_state
from .call import Inputs, Options, count_angles, output_layout

INPUT_COUNT = len(Inputs._fields)
STATE_COUNT = len(State._fields)


def mask_of(flags: Sequence[bool]) -> int:
    return sum([1 << index for index, flag in enumerate(flags) if flag])


def spread(values: Sequence[Any], mask: int, count: int) -> list[Any]:
    """`count` fields: the values where the mask has a bit, and None elsewhere."""
    remaining = iter(values)
    return [next(remaining) if mask >> index & 1 else None for index in range(count)]


def pack(inputs: Inputs, state: Optional[State]) -> tuple[list[Tensor], int]:
    fields = [*inputs, *(state or ())]
    return [field for field in fields if field is not None], mask_of([field is not None for field in fields])


def unpack(tensors: Sequence[Tensor], present: int) -> tuple[Inputs, Optional[State]]:
    fields = spread(tensors, present, INPUT_COUNT + STATE_COUNT)
    return Inputs(*fields[:INPUT_COUNT]), State(*fields[INPUT_COUNT:]) if present >> INPUT_COUNT else None


def zero_state(inputs: Inputs, sequences: int) -> State:
    return allocate_state(
        sequences,
        nheads=inputs.v.shape[2],
        headdim=inputs.v.shape[3],
        d_state=inputs.q.shape[4],
        num_angles=count_angles(inputs),
        mimo_rank=inputs.q.shape[2],
        dtype=inputs.v.dtype,
        device=inputs.v.device,
    )


def fake_outputs(
    tensors: Sequence[Tensor], present: int, cu_seqlens: Optional[Tensor], options: Options
) -> list[Tensor]:
    """y and the four parts of the state, as every forward operator lays them out."""
    inputs, _ = unpack(tensors, present)
    sequences = inputs.v.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return [inputs.v.new_empty(output_layout(inputs, options)[1]), *zero_state(inputs, sequences)]
