"""`flush`: bring rows of a pool up to date with their rings."""

from collections.abc import Sequence
from typing import Optional

import torch
from torch import Tensor

from .._core.checks import INDEX_DTYPES, check_axes, check_tensor, check_untransformed, check_written
from .._core.operators import in_place
from .._ops import add_op_namespace_prefix, ops
from .._state import State
from . import torch_step
from .plan import choose_path
from .ring import Ring, check_is_ring, check_pool, check_ring
from .rounding import check_seed

_flush = in_place(ops.flush.default)
torch.library.register_fake(add_op_namespace_prefix("flush"), lambda *call: None)


def flush(
    state: Sequence[Tensor],
    ring: Ring,
    slots: Optional[Tensor] = None,
    *,
    positions: Tensor,
    out_slots: Optional[Tensor] = None,
    mimo_v: Optional[Tensor] = None,
    seed: Optional[Tensor] = None,
    path: Optional[str] = None,
) -> None:
    """Fold the tokens that each sequence has kept into an ordinary `State`, whose ring is then at position 0.

    Args:
        slots, positions: (n,), as in `step`. A position that the ring cannot serve changes nothing.
        out_slots: (n,) the row that receives the state. Defaults to `slots`. If it is another row, the sequence's own
            row and ring stay as they are, and it goes on from its position.
        mimo_v: what the steps were given, which for a layer is its `mimo_x`.
        seed: as in `step`.
    """
    check_is_ring(ring)
    pool, sizes = check_pool(state, ring.dtype)
    check_ring(ring, pool, sizes)
    check_untransformed("flush", *pool, mimo_v)
    for name, part in zip(State._fields, pool):
        check_written(f"state.{name}", part)
    if slots is not None:
        check_axes("slots", slots, "n")
        sizes = sizes._replace(batch=slots.shape[0], sequences=slots.shape[0])
    check_tensor("positions", positions, INDEX_DTYPES, sizes.device, ("n,", (sizes.sequences,)))
    for name, indices in (("slots", slots), ("out_slots", out_slots)):
        if indices is not None:
            check_tensor(name, indices, INDEX_DTYPES, sizes.device, ("n,", (sizes.sequences,)))
    if mimo_v is not None:
        layout = "H, R, P", (sizes.nheads, sizes.rank, sizes.headdim)
        check_tensor("mimo_v", mimo_v, (torch.float32, sizes.dtype), sizes.device, layout)
    elif sizes.rank > 1:
        raise ValueError(
            f"mimo_v: expected that of the steps for a state of rank {sizes.rank}, or ones if they had none"
        )
    check_seed(seed, sizes)
    with torch.no_grad():
        if choose_path("step", sizes, path) == "torch" or sizes.sequences == 0:
            torch_step.flush(pool, ring, sizes, slots, positions, out_slots, mimo_v, seed)
        else:
            _flush(*state, *ring, positions, slots, out_slots, mimo_v, seed)
