"""`step`: decode one token, or verify a short draft, against a pool of states."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from .._core.checks import INDEX_DTYPES, check_is_tensor, check_range, check_tensor, check_written
from .._core.internals import bump_versions, is_plain_eager
from .._core.operators import unrecorded
from .._ops import ops
from .call import Call, Targets, check_slots, make_call, pack
from .inputs import OPTIONAL_TENSORS, check_inputs, output_layout
from .paths import path_of
from .ring import MAX_DRAFT, Ring, check_ring
from .rounding import check_seed

MAX_OUTLINES = 1024

# A fake tensor's sizes may be symbols, so subclasses are checked every time.
PLAIN_TENSORS = frozenset([Tensor, torch.nn.Parameter])
_PLAIN_TYPES = PLAIN_TENSORS | {type(None), bool, int, float, str}


class _Launch(NamedTuple):
    """What the checks conclude about a call that the kernel serves."""

    given: list[str]  # the options that are tensors, in the order of Inputs
    settings: tuple[Any, ...]  # the mask of those tensors, and the Options
    y_shape: tuple[int, ...]


# The checks take far longer than a step, and a decoder makes the same few calls for ever. So a call with a known
# outline goes to `repeat_step`, which launches only if `portable_step` has had the same layouts, dtypes and devices.
_launches: dict[Hashable, _Launch] = {}
_repeat_step = unrecorded(ops.repeat_step.default)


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
    cu_seqlens: Optional[Tensor] = None,
    ring: Optional[Ring] = None,
    positions: Optional[Tensor] = None,
    chunk_size: Optional[int] = None,
    path: Optional[str] = None,
    **options: Any,
) -> Tensor:
    """Advance `state` in place and return y. For inference: nothing is recorded for autograd.

    The tensors and options are those of `forward`, without the S axis for one token or with S at most 16 for a draft.

    Args:
        state: a `State` with a row per sequence, or a pool of any size if `slots` is given.
        slots: (n,) the row each sequence reads. A slot outside the pool is padding: zero output, nothing touched.
        out_slots: (n,) the row that receives the state after the last token, or (n, S) after each token. A slot
            outside the pool means nowhere. Defaults to `slots`.
        out: a tensor that receives y.
        seed: integers that turn on stochastic rounding of a 16-bit `state.ssm`: one, or (n, 1) for noise that does not
            depend on a sequence's row. Change their values for every call.
        cu_seqlens: (n + 1,) bounds of n drafts packed along S, with B = 1 and any S. `out_slots` may then have any
            number of columns. A draft with more tokens than those, or than 16, gets NaN and touches nothing.
        ring: from `allocate_ring`. It keeps the latest tokens, and `state` is written only once in its window.
        positions: (n,) with `ring`, the tokens that each sequence has kept since its last prefill or `flush`. To reject
            part of a draft, count only the rest. A position that the ring cannot serve gets NaN and touches nothing.
    """
    rest = adt, dt, trap, slots, out_slots, out, seed, cu_seqlens, positions
    outline = _outline(q, k, v, rest, state, options, chunk_size, path) if may_repeat_with(ring, positions, v) else None
    launch = None if outline is None else _launches.get(outline)
    if launch is not None:
        y = v.new_empty(*launch.y_shape) if out is None else out
        tensors: list[Any] = [q, k, v, adt, dt, trap, *map(options.get, launch.given)]
        targets = Targets(state, y, slots, out_slots, seed, cu_seqlens, ring, positions)
        if _repeat_step(tensors, *launch.settings, *targets.arguments()):
            count_writes(state, out, ring)
            return y
        del y, targets

    check_is_tensor("v", v)
    if v.dim() not in (3, 4):
        raise ValueError(f"v: expected shape (B, H, P) or (B, S, H, P), got {tuple(v.shape)}")
    if cu_seqlens is not None and v.dim() == 3:
        raise ValueError(f"v: expected shape (1, S, H, P) with cu_seqlens, got {tuple(v.shape)}")
    inputs, settings, sizes = check_inputs("step", (q, k, v, adt, dt, trap), options, cu_seqlens, v.dim() == 4)
    if cu_seqlens is None:
        check_range("v", "a draft length S", sizes.seqlen, 0, MAX_DRAFT)
    call = make_call("step", inputs, settings, sizes, cu_seqlens, state, chunk_size, path)
    axes, y_shape = output_layout(sizes, settings.keep_ranks)
    if v.dim() == 3:
        axes, y_shape = axes.replace("S, ", ""), (y_shape[0], *y_shape[2:])
    if out is not None:
        check_tensor("out", out, (v.dtype,), v.device, (axes, y_shape))
        check_written("out", out)

    given = [name for name in OPTIONAL_TENSORS if options.get(name) is not None]
    tensors = [q, k, v, adt, dt, trap, *[options[name] for name in given]]
    y = v.new_empty(y_shape) if out is None else out
    targets = Targets(state, y, slots, out_slots, seed, cu_seqlens, ring, positions)
    check_step_targets(call, targets)
    with torch.no_grad():
        path_of(call).step(call, tensors, targets)
    if outline is not None and call.path != "torch":
        if len(_launches) >= MAX_OUTLINES:
            _launches.clear()
        _launches[outline] = _Launch(given, (pack(inputs)[1], *settings), y_shape)
    return y


def check_step_targets(call: Call, targets: Targets) -> None:
    """All but the state and y."""
    assert call.state is not None
    sizes, out_slots, ring = call.sizes, targets.out_slots, targets.ring
    each = "n,", (sizes.sequences,)
    if out_slots is not None:
        check_is_tensor("out_slots", out_slots)
        is_free = call.cu_seqlens is not None and out_slots.dim() == 2
        each_token = "n, S", (sizes.sequences, max(out_slots.shape[1], 1) if is_free else sizes.seqlen)
        check_tensor("out_slots", out_slots, INDEX_DTYPES, sizes.device, each, each_token)
    check_seed(targets.seed, sizes)
    check_slots(call, targets.slots)
    if ring is None:
        if targets.positions is not None:
            raise ValueError("positions: expected None without `ring`")
        return
    check_ring(ring, call.state, sizes)
    check_tensor("positions", targets.positions, INDEX_DTYPES, sizes.device, each)
    if out_slots is not None:
        raise ValueError("out_slots: expected None with `ring`; roll back by `positions`, and fork by `flush`")
    if call.cu_seqlens is None and sizes.seqlen > ring.draft:
        raise ValueError(f"ring: expected one allocated with a draft of at least {sizes.seqlen}, got {ring.draft}")


def may_repeat_with(ring: Any, positions: Any, v: Any) -> bool:
    """What the operators that repeat a step cannot check about a ring."""
    if ring is None:
        return positions is None
    if type(ring) is not Ring or type(ring.entries) not in PLAIN_TENSORS or type(v) not in PLAIN_TENSORS:
        return False
    return type(ring.window) is int and type(ring.draft) is int and ring.dtype == v.dtype


def count_writes(state: Sequence[Tensor], out: Optional[Tensor], ring: Optional[Ring]) -> None:
    bump_versions(state if out is None else (*state, out))
    if ring is not None:
        bump_versions((ring.entries,))


def _outline(
    q: Any, k: Any, v: Any, rest: tuple[Any, ...], state: Any, options: dict[str, Any], chunk_size: Any, path: Any
) -> Optional[Hashable]:
    """All that decides a `_Launch`, and the type of every argument. None if the call must be checked every time."""
    if not (is_plain_eager() and type(q) in PLAIN_TENSORS and type(v) in PLAIN_TENSORS):
        return None
    if not isinstance(state, (tuple, list)):
        return None
    types = tuple(map(type, (k, *rest, *state, *options.values(), chunk_size, path)))
    if not _PLAIN_TYPES.issuperset(types):
        return None
    get = options.get
    return (
        types,
        *options,
        get("rotary"),
        get("squash_angles"),
        get("norm_eps"),
        chunk_size,
        path,
        q.shape,
        v.shape,
        v.device,
    )
