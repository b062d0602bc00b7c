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

MAX_DRAFT = 16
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
    outline = _outline(q, k, v, (adt, dt, trap, slots, out_slots, out, seed), state, options, chunk_size, path)
    launch = None if outline is None else _launches.get(outline)
    if launch is not None:
        y = v.new_empty(*launch.y_shape) if out is None else out
        tensors: list[Any] = [q, k, v, adt, dt, trap, *map(options.get, launch.given)]
        if _repeat_step(tensors, *launch.settings, *state, y, slots, out_slots, seed):
            bump_versions(state if out is None else (*state, out))
            return y
        del y

    check_is_tensor("v", v)
    if v.dim() not in (3, 4):
        raise ValueError(f"v: expected shape (B, H, P) or (B, S, H, P), got {tuple(v.shape)}")
    inputs, settings, sizes = check_inputs("step", (q, k, v, adt, dt, trap), options, None, v.dim() == 4)
    check_range("v", "a draft length S", sizes.seqlen, 0, MAX_DRAFT)
    call = make_call("step", inputs, settings, sizes, None, state, chunk_size, path)
    check_step_indices(call, slots, out_slots, seed)
    axes, y_shape = output_layout(sizes, settings.keep_ranks)
    if v.dim() == 3:
        axes, y_shape = axes.replace("S, ", ""), (y_shape[0], *y_shape[2:])
    if out is not None:
        check_tensor("out", out, (v.dtype,), v.device, (axes, y_shape))
        check_written("out", out)

    given = [name for name in OPTIONAL_TENSORS if options.get(name) is not None]
    tensors = [q, k, v, adt, dt, trap, *[options[name] for name in given]]
    y = v.new_empty(y_shape) if out is None else out
    with torch.no_grad():
        path_of(call).step(call, tensors, Targets(state, y, slots, out_slots, seed))
    if outline is not None and call.path != "torch":
        if len(_launches) >= MAX_OUTLINES:
            _launches.clear()
        _launches[outline] = _Launch(given, (pack(inputs)[1], *settings), y_shape)
    return y


def check_step_indices(
    call: Call, slots: Optional[Tensor], out_slots: Optional[Tensor], seed: Optional[Tensor]
) -> None:
    batch, seqlen, device = call.sizes.batch, call.sizes.seqlen, call.sizes.device
    if out_slots is not None:
        check_tensor("out_slots", out_slots, INDEX_DTYPES, device, ("B,", (batch,)), ("B, S", (batch, seqlen)))
    if seed is not None:
        check_tensor("seed", seed, INDEX_DTYPES, device, ("", ()), ("1,", (1,)))
    check_slots(call, slots)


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
