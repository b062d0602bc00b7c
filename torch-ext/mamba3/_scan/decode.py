"""`step`: decode one token, or verify a short draft, against a pool of states."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .._core.checks import INDEX_DTYPES, Layout, check_chunk_size, check_is_tensor, check_range, check_tensor
from .._core.documents import keep_where
from .._ops import add_op_namespace_prefix, ops
from .._state import State
from . import torch_path
from .api import path_for
from .call import Inputs, Options, output_layout, prepare_inputs, prepare_state
from .packing import pack
from .pool import check_slots, in_pool, prepare_slots, read_rows, write_rows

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
# outline goes to `repeat_step`, which launches only if `portable_step` has had the same shapes, dtypes and devices.
_launches: dict[Hashable, _Launch] = {}
_repeat_step = ops.repeat_step.default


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
    outline = _outline((q, k, v, adt, dt, trap, slots, out_slots, out, seed), state, options, chunk_size, path)
    launch = None if outline is None else _launches.get(outline)
    if launch is not None:
        y = v.new_empty(launch.y_shape) if out is None else out
        tensors = [q, k, v, adt, dt, trap, *map(options.get, launch.given)]
        if _repeat_step(tensors, *launch.settings, *state, y, slots, out_slots, seed):
            return y

    inputs, settings, pool = check_step(q, k, v, adt, dt, trap, state, slots, out_slots, out, seed, chunk_size, options)
    with torch.no_grad():
        if path_for("step", inputs, path) == "torch" or inputs.v.shape[1] == 0:
            slots = prepare_slots(slots, pool, v.shape[0])
            y = _step_in_torch(inputs, settings, pool, slots, slots if out_slots is None else out_slots, seed)
            y = y if v.dim() == 4 else y.squeeze(1)
            return y if out is None else out.copy_(y)
        given = [name for name in Inputs._fields if options.get(name) is not None]
        launch = _Launch(given, (pack(inputs, None)[1], *settings), _y_layout(inputs, settings, v)[1])
        y = v.new_empty(launch.y_shape) if out is None else out
        tensors = [q, k, v, adt, dt, trap, *[options[name] for name in given]]
        ops.portable_step(tensors, *launch.settings, *state, y, slots, out_slots, seed)
    if outline is not None:
        if len(_launches) >= MAX_OUTLINES:
            _launches.clear()
        _launches[outline] = launch
    return y


def is_traced() -> bool:
    return torch.compiler.is_compiling() or is_in_torch_dispatch_mode()


def _outline(tensors: tuple[Any, ...], state: Any, options: dict[str, Any], *hints: Any) -> Optional[Hashable]:
    """All that decides a `_Launch`, and the type of every argument. None if the call may be being traced."""
    if is_traced() or not isinstance(state, (tuple, list)):
        return None
    types = tuple(map(type, (*tensors, *state, *options.values(), *hints)))
    q, _, v = tensors[:3]
    if not _PLAIN_TYPES.issuperset(types) or types[0] not in PLAIN_TENSORS or types[2] not in PLAIN_TENSORS:
        return None
    settings = options.get("rotary"), options.get("squash_angles"), options.get("norm_eps")
    return types, tuple(options), settings, hints, q.shape, v.shape, v.device


def _y_layout(inputs: Inputs, options: Options, v: Tensor) -> Layout:
    axes, sizes = output_layout(inputs, options)
    return (axes, sizes) if v.dim() == 4 else (axes.replace("S, ", ""), (sizes[0], *sizes[2:]))


def check_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    adt: Tensor,
    dt: Tensor,
    trap: Tensor,
    state: Sequence[Tensor],
    slots: Optional[Tensor],
    out_slots: Optional[Tensor],
    out: Optional[Tensor],
    seed: Optional[Tensor],
    chunk_size: Optional[int],
    options: dict[str, Any],
) -> tuple[Inputs, Options, State]:
    check_is_tensor("v", v)
    if v.dim() not in (3, 4):
        raise ValueError(f"v: expected shape (B, H, P) or (B, S, H, P), got {tuple(v.shape)}")
    inputs, settings = prepare_inputs(q, k, v, adt, dt, trap, v.dim() == 4, **options)
    batch, seqlen = inputs.v.shape[:2]
    check_range("v", "a draft length S", seqlen, 0, MAX_DRAFT)
    check_chunk_size(chunk_size)
    pool = prepare_state("state", state, inputs, None)
    if out_slots is not None:
        check_tensor("out_slots", out_slots, INDEX_DTYPES, v.device, ("B,", (batch,)), ("B, S", (batch, seqlen)))
    if out is not None:
        check_tensor("out", out, (v.dtype,), v.device, _y_layout(inputs, settings, v))
    if seed is not None:
        check_tensor("seed", seed, INDEX_DTYPES, v.device, ("", ()), ("1,", (1,)))
    check_slots(slots, pool, batch)
    return inputs, settings, pool


@torch.library.register_fake(add_op_namespace_prefix("portable_step"))
def _step_fake(*call: Any) -> None:
    return None


# Autograd has nothing to record, and passing it by costs less than `no_grad`.
_library = torch.library.Library(_repeat_step.namespace, "IMPL")
_library.impl("repeat_step", torch.library.fallthrough_kernel, "Autograd")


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
        y, after = torch_path.forward(tokens, options, state, None, True)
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
