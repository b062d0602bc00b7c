"""`step`: decode one token, or verify a short draft, against a pool of states."""

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from . import _torch_path
from ._checks import INDEX_DTYPES, check_is_tensor, check_range, check_tensor
from ._chunks import keep_where
from ._inputs import Inputs, Options, check_chunk_size, output_layout, prepare_inputs, prepare_state
from ._ops import add_op_namespace_prefix, ops
from ._packing import pack
from ._pool import check_slots, in_pool, prepare_slots, read_rows, write_rows
from ._scan import path_for
from ._state import State

MAX_DRAFT = 16


def step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    adt: Tensor,
    dt: Tensor,
    trap: Tensor,
    state: Sequence[Tensor],
    *,
    slots: Optional[Tensor] = None,
    out_slots: Optional[Tensor] = None,
    out: Optional[Tensor] = None,
    seed: Optional[Tensor] = None,
    chunk_size: Optional[int] = None,
    path: Optional[str] = None,
    **options: Any,
) -> Tensor:
    """Advance `state` in place and return y. For inference: nothing is recorded for autograd.

    The tensors and options are those of `forward`, without the S axis for one token or with S at most 16 for a draft.

    Args:
        state: a `State` with a row per sequence, or a pool of any size if `slots` is given.
        slots: (B,) the row each sequence reads. A slot outside the pool is padding: zero output, nothing touched.
        out_slots: (B,) the row that receives the state after the last token, or (B, S) after each token. A slot
            outside the pool means nowhere. Defaults to `slots`.
        out: a tensor that receives y.
        seed: an integer tensor of one element that turns on stochastic rounding of a 16-bit `state.ssm`. Change its
            value for every call.
    """
    check_is_tensor("v", v)
    if v.dim() not in (3, 4):
        raise ValueError(f"v: expected shape (B, H, P) or (B, S, H, P), got {tuple(v.shape)}")
    is_draft = v.dim() == 4
    inputs, settings = prepare_inputs(q, k, v, adt, dt, trap, is_draft, **options)
    batch, seqlen = inputs.v.shape[:2]
    check_range("v", "a draft length S", seqlen, 0, MAX_DRAFT)
    check_chunk_size(chunk_size)
    pool = prepare_state("state", state, inputs, None)
    if out_slots is not None:
        check_tensor("out_slots", out_slots, INDEX_DTYPES, v.device, ("B,", (batch,)), ("B, S", (batch, seqlen)))
    axes, sizes = output_layout(inputs, settings)
    if not is_draft:
        axes, sizes = axes.replace("S, ", ""), (batch, *sizes[2:])
    if out is not None:
        check_tensor("out", out, (v.dtype,), v.device, (axes, sizes))
    if seed is not None:
        check_tensor("seed", seed, INDEX_DTYPES, v.device, ("", ()), ("1,", (1,)))
    path = path_for("step", inputs, path)
    check_slots(slots, pool, batch)

    with torch.no_grad():
        if path == "portable" and seqlen > 0:
            y = v.new_empty(sizes) if out is None else out
            ops.portable_step.default(*pack(inputs, None), *settings, *pool, y, slots, out_slots, seed)
            return y
        slots = prepare_slots(slots, pool, batch)
        y = _step_in_torch(inputs, settings, pool, slots, slots if out_slots is None else out_slots, seed)
        y = y if is_draft else y.squeeze(1)
        return y if out is None else out.copy_(y)


@torch.library.register_fake(add_op_namespace_prefix("portable_step"))
def _step_fake(*call: Any) -> None:
    return None


def _step_in_torch(
    inputs: Inputs, options: Options, pool: State, slots: Tensor, out_slots: Tensor, seed: Optional[Tensor]
) -> Tensor:
    if out_slots.dim() == 1:
        runs = [(inputs, out_slots)]
    else:
        runs = [(_token(inputs, t), out_slots[:, t]) for t in range(inputs.v.shape[1])]
    is_real = in_pool(slots, pool)
    state = read_rows(pool, slots, is_real)
    outputs = [inputs.v.new_empty(output_layout(inputs, options)[1])[:, :0]]
    for tokens, destination in runs:
        y, after = _torch_path.forward(tokens, options, state, None, True)
        assert after is not None
        write_rows(pool, destination, is_real, after, seed)
        state = after
        outputs.append(y)
    return keep_where(is_real, torch.cat(outputs, 1))


def _token(inputs: Inputs, t: int) -> Inputs:
    axes = {"q": 1, "k": 1, "v": 1, "z": 1, "angles": 1, "adt": 2, "dt": 2, "trap": 2}
    fields: Any = [
        x.narrow(axes[name], t, 1) if name in axes and x is not None else x for name, x in zip(Inputs._fields, inputs)
    ]
    return Inputs(*fields)
