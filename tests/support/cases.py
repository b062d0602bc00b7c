"""The calls that the forward and the backward are both tested on."""

import itertools
import math

import pytest
import torch
from torch import bfloat16, float16, float32, float64

from .calls import OPTIONAL_TENSORS, TOKEN_AXIS, make_call, map_tensors, tensors_of, tokens
from .targets import CPU, CUDA_TORCH, FRAGMENTS, HOPPER, PANELS, PORTABLE, PORTABLE_FLOAT32

RAGGED = (0, 1, 70, 0, 0, 64, 2, 17, 1, 129, 0)


def _describe(spec):
    def show(value):
        if isinstance(value, tuple):
            return "+".join(map(str, value)) if 0 < len(value) < 3 else f"{len(value)}_items"
        return str(value).removeprefix("torch.")

    return ",".join(name if value is True else f"{name}={show(value)}" for name, value in spec.items()) or "default"


def parametrize(*groups):
    """Each group is a target and the keyword arguments of `make_call` to try on it."""
    params = [target.param(spec, id=_describe(spec)) for target, specs in groups for spec in specs]
    return pytest.mark.parametrize(("target", "spec"), params)


def _lengths():
    for seqlen, rank in itertools.product([1, 2, 50, 63, 64, 65, 197], [None, 4]):
        yield {"seqlen": seqlen, "rank": rank, "state": True}


def _heads():
    for nheads, ngroups in [(1, 1), (3, 1), (3, 3), (6, 2), (10, 1), (10, 2), (10, 10), (24, 1)]:
        yield {"nheads": nheads, "ngroups": ngroups, "rank": 2 if ngroups == 2 else None}


def _angles(d_state):
    counts = [0, 1, 5, d_state // 4, d_state // 2]
    for count, rotary, per_head in itertools.product(counts, ["interleaved", "half"], [False, True]):
        rank = 2 if per_head == (rotary == "half") else None
        yield {"num_angles": count, "rotary": rotary, "per_head_angles": per_head, "rank": rank, "state": True}
    yield {"squash_angles": False}
    yield {"squash_angles": False, "per_head_angles": True, "rank": 4}


def _options():
    for rank in (None, 4):
        names = [name for name in OPTIONAL_TENSORS if rank or not name.startswith("mimo")]
        yield {"rank": rank, "options": ()}
        yield {"rank": rank, "options": (), "state": True}
        for name in names:
            yield {"rank": rank, "options": (name,)}
        yield {"rank": rank, "per_channel_skip": True}
        yield {"rank": rank, "norm": True, "norm_eps": 3.0}


def _dtypes(dtype):
    for rank in (None, 2):
        yield {"dtype": dtype, "rank": rank, "side_dtype": float32, "state": True, "state_kv_dtype": float32}
        yield {"dtype": dtype, "rank": rank, "side_dtype": dtype, "parameter_dtype": dtype, "norm": True}
    yield {"dtype": dtype, "state": True, "ssm_dtype": bfloat16}
    yield {"dtype": dtype, "state": True, "ssm_dtype": float16}


def _packed():
    for rank, state in itertools.product([None, 4], [False, True]):
        yield {"lengths": RAGGED, "rank": rank, "state": state}
    yield {"lengths": RAGGED, "rank": 8, "norm": True, "ngroups": 2, "state": True, "index_dtype": torch.int64}
    yield {"lengths": RAGGED, "rank": 2, "options": ("angles", "z"), "per_head_angles": True}
    yield {"lengths": (130,)}
    yield {"lengths": (1,) * 40, "state": True}


def _whole_tile_instances():
    for dtype, d_state, headdim, rank in itertools.product([bfloat16, float16], [64, 128], [64, 128], [None, 2, 4, 8]):
        shape = {"dtype": dtype, "d_state": d_state, "headdim": headdim, "rank": rank}
        yield {**shape, "seqlen": 150}
        yield {**shape, "lengths": (67, 0, 1, 90), "state": True, "norm": True, "ngroups": 2}
    for headdim, rank in itertools.product([64, 128], [1, 2, 8]):
        yield {"headdim": headdim, "rank": rank, "options": ("angles", "mimo_v", "mimo_z", "z", "D"), "norm": True}
    yield {"rank": 1, "state": True}
    for d_state, rotary in itertools.product([64, 128], ["interleaved", "half"]):
        yield {"d_state": d_state, "headdim": 128, "num_angles": d_state // 2, "rotary": rotary, "state": True}


def _instances_without_norm():
    for dtype, (d_state, headdim), rank in itertools.product([bfloat16, float16], [(64, 128), (128, 64)], [1, 2, 4, 8]):
        shape = {"dtype": dtype, "d_state": d_state, "headdim": headdim, "rank": rank}
        yield {**shape, "lengths": (67, 0, 1, 90), "state": True, "ngroups": 2}
    for rank in (2, 8):
        yield {"headdim": 128, "rank": rank, "options": ("angles", "mimo_v", "mimo_z", "z", "D")}


def _padded_sizes():
    """Smaller than a tile in every way, with rows and halves of rows that are whole vectors or not."""
    sizes = [(7, 6), (8, 16), (32, 32), (33, 18), (40, 80), (72, 24), (100, 66), (120, 120)]
    for (headdim, d_state), rotary in itertools.product(sizes, ["interleaved", "half"]):
        shape = {"headdim": headdim, "d_state": d_state, "num_angles": d_state // 2, "rotary": rotary}
        yield {**shape, "lengths": (67, 0, 1, 90), "state": True, "rank": 3 if rotary == "half" else None}
    for rank in (3, 5, 6, 7):
        shape = {"rank": rank, "headdim": 16 * rank, "d_state": 96, "dtype": float16}
        yield {**shape, "norm": True, "state": True, "ssm_dtype": float16}
        yield {**shape, "lengths": (67, 0, 1, 90), "options": ("angles", "q_bias", "z", "D"), "per_channel_skip": True}
    yield {"headdim": 24, "d_state": 16, "options": ("D",)}


def _portable_sizes(dtype):
    # With one channel a gradient can be a single sum that nearly cancels, which 16 bits cannot resolve.
    sizes = [
        (1, 2) if dtype == float32 else (7, 6),
        (8, 16),
        (16, 256),
        (33, 18),
        (32, 130),
        (96, 32),
        (128, 64),
        (130, 192),
        (256, 256),
    ]
    for (headdim, d_state), rotary in itertools.product(sizes, ["interleaved", "half"]):
        shape = {"dtype": dtype, "headdim": headdim, "d_state": d_state, "num_angles": d_state // 2, "rotary": rotary}
        yield {**shape, "nheads": 2, "state": True, "rank": 3 if rotary == "half" else None}
    for rank in range(1, 9):
        yield {"dtype": dtype, "rank": rank, "state": True, "norm": rank % 2 == 0, "headdim": 20 * rank, "nheads": 2}
    yield {"dtype": dtype, "rank": 5, "headdim": 200, "nheads": 2, "norm": True, "options": ("angles", "z", "D")}
    yield {"dtype": dtype, "lengths": RAGGED, "rank": 7, "headdim": 65, "d_state": 150, "nheads": 2, "norm": True}


def _torch_sizes():
    for headdim, d_state in [(1, 2), (16, 256), (32, 18), (96, 32), (128, 64), (256, 16)]:
        yield {"headdim": headdim, "d_state": d_state, "num_angles": d_state // 2, "nheads": 2, "state": True}
    for rank in range(1, 9):
        yield {"rank": rank, "state": True, "norm": rank % 2 == 0}
    for chunk_size in (1, 7, 64, 10**9):
        yield {"chunk_size": chunk_size, "lengths": RAGGED, "state": True}
    # The torch path in float64 is the yardstick for long inputs, so it is itself measured against the reference.
    for rank, chunk_size in itertools.product([None, 3], [5, None]):
        exact = {"dtype": float64, "rank": rank, "chunk_size": chunk_size, "state": True, "ngroups": 2}
        yield {**exact, "seqlen": 290}
        yield {**exact, "lengths": RAGGED, "norm": True}


def _common(target):
    return [*_lengths(), *_heads(), *_angles(target.d_state), *_options(), *_packed(), *_dtypes(bfloat16)]


short_calls = parametrize(
    (CPU, [*_common(CPU), *_dtypes(float16), *_torch_sizes()]),
    (HOPPER, [*_common(HOPPER), *_dtypes(float16), *_whole_tile_instances(), *_padded_sizes(), {"chunk_size": 7}]),
    (FRAGMENTS, [*_common(FRAGMENTS), *_dtypes(float16), *_whole_tile_instances(), *_instances_without_norm()]),
    (PORTABLE, [*_common(PORTABLE), *_dtypes(float16), *_portable_sizes(bfloat16), {"chunk_size": 7}]),
    (PANELS, [*_lengths(), *_packed(), *_options(), *_dtypes(float16)]),
    (PORTABLE_FLOAT32, [*_lengths(), *_packed(), *_portable_sizes(float32), {"squash_angles": False}]),
    (CUDA_TORCH, [{"state": True}, {"dtype": bfloat16, "rank": 3}, {"dtype": float64, "lengths": RAGGED}]),
)

# So few heads that the kernels have to split the sequences to fill the card.
_UNEVEN = (3001, 17, 0, 1024, 5555, 64, 1, 2049)
_LONG = [
    {"batch": 1, "seqlen": 16_384, "nheads": 2, "decay": 0.01},
    {"batch": 2, "seqlen": 8191, "nheads": 2, "state": True, "decay": 0.01, "rotary": "half", "per_head_angles": True},
    {"batch": 1, "seqlen": 8197, "nheads": 2, "rank": 4, "state": True, "norm": True, "decay": 0.01},
    {"lengths": _UNEVEN, "nheads": 2, "state": True, "decay": 0.01},
    {"lengths": _UNEVEN, "nheads": 2, "rank": 4},
]
_LONG_INSTANCES = [
    {"batch": 1, "seqlen": 8200, "nheads": 2, "headdim": 128, "rank": 2, "state": True, "decay": 0.01},
    {"batch": 1, "seqlen": 8200, "nheads": 3, "d_state": 64, "dtype": float16, "num_angles": 32},
    {"batch": 1, "seqlen": 8200, "nheads": 2, "d_state": 64, "headdim": 128, "rank": 8, "options": ()},
    {"batch": 1, "seqlen": 4200, "nheads": 2, "d_state": 40, "headdim": 72, "rank": 3, "state": True, "decay": 0.01},
    {"batch": 1, "seqlen": 4200, "nheads": 2, "d_state": 104, "num_angles": 52, "rotary": "half", "decay": 0.01},
]
_LONG_WIDE = {"batch": 1, "seqlen": 2500, "nheads": 1, "rank": 3, "headdim": 70, "d_state": 180, "num_angles": 90}


def _a_few_too_many(batch, nheads=48):
    """Strands for more than a whole number of waves on an H100: a relay or, with only a few more, two portions."""
    shared = {"batch": batch, "decay": 0.01, "d_state": 64, "state": True}
    yield {**shared, "seqlen": 2500, "nheads": nheads}
    yield {**shared, "seqlen": 650, "nheads": nheads // 2, "rank": 4, "headdim": 128, "norm": True, "dtype": float16}


# Too many for their segments to fit in one wave.
_HALF_A_WAVE = {"batch": 2, "seqlen": 2100, "nheads": 34, "rank": 8, "d_state": 64, "state": True, "decay": 0.01}
long_calls = parametrize(
    (CPU, _LONG[:4]),
    (HOPPER, [*_LONG, *_LONG_INSTANCES, *_a_few_too_many(3), *_a_few_too_many(3, nheads=60), _HALF_A_WAVE]),
    (FRAGMENTS, [*_LONG, *_LONG_INSTANCES, *_a_few_too_many(6), _HALF_A_WAVE]),
    (PORTABLE, [*_LONG, {**_LONG_WIDE, "dtype": float16, "decay": 0.01}, *_a_few_too_many(6), _HALF_A_WAVE]),
    (PANELS, _LONG),
    (PORTABLE_FLOAT32, [*_LONG, {**_LONG_WIDE, "state": True, "decay": 0.01}]),
)

# More work than the card has SMs, so that a block takes one piece after another.
_CROWDED = [
    {"batch": 5, "seqlen": 333, "nheads": 64, "state": True},
    {"batch": 3, "seqlen": 301, "nheads": 64, "rank": 2, "ngroups": 8, "d_state": 64},
    {"lengths": (700, 900, 30, 500), "nheads": 32},  # planned with cuts, but none is long enough for one
    # The card chooses its own cuts: a few short segments at the end of one sequence, and then in two of many.
    {
        "lengths": (1500, 9, 512, 2777, 32, 350, 1, 1025, 166, 1820),
        "nheads": 32,
        "rank": 4,
        "state": True,
        "decay": 0.05,
    },
    {"lengths": (*[0, 1] * 20, 2100, *[0] * 1100, 70, 1500), "nheads": 16, "rank": 2, "decay": 0.05},
    {"lengths": RAGGED * 3, "nheads": 32, "state": True},
    # Long enough for the angles to be squashed ahead of the sweep.
    {"batch": 3, "seqlen": 1601, "nheads": 48, "num_angles": 19, "state": True},
    {"lengths": (5000, 1, 2003), "nheads": 32, "side_dtype": float32},
]
crowded_calls = parametrize((HOPPER, _CROWDED), (FRAGMENTS, _CROWDED), (PORTABLE, _CROWDED))

# For bitwise equality with the card full.
REPEATED = [
    {"batch": 5, "seqlen": 500, "nheads": 64},
    {"batch": 5, "seqlen": 200, "nheads": 64, "rank": 4, "norm": True},
    {"lengths": (5000, 1, 900), "nheads": 8, "state": True},
    {"batch": 3, "seqlen": 400, "nheads": 48, "rank": 8},
]


def _surrounded(x, offset, padding):
    """`x` with NaNs before each row and after it."""
    buffer = x.new_full((*x.shape[:-1], offset + x.shape[-1] + padding), math.nan)
    return buffer[..., offset : offset + x.shape[-1]].copy_(x)


def _from_projection(call, offset, padding):
    """As a layer gives them: slices of one wide row per token, with adt, dt and trap transposed."""
    by_token = {name: call[name].transpose(1, axis) for name, axis in TOKEN_AXIS.items() if name in call}
    names = [name for name in ("z", "v", "k", "q", "angles", "trap") if name in call]
    columns = [by_token[name].flatten(2) for name in names]
    slices = _surrounded(torch.cat(columns, 2), offset, padding).split([x.shape[2] for x in columns], 2)
    views = {name: x.view(by_token[name].shape) for name, x in zip(names, slices)}
    views.update({name: by_token[name].contiguous() for name in ("adt", "dt")})
    return {**call, **{name: x.transpose(1, TOKEN_AXIS[name]) for name, x in views.items()}}


def _reversed_axes(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def _odd_unit_strides(x):
    return x.as_strided(x.shape, [12_345 if size == 1 else stride for size, stride in zip(x.shape, x.stride())])


def _every_other_element(x):
    return torch.stack([x, x * math.nan], -1)[..., 0]


# Ways to lay out one tensor.
RESTRIDINGS = [
    torch.Tensor.contiguous,
    lambda x: _surrounded(x, 8, 8),
    lambda x: _surrounded(x, 1, 2),
    _every_other_element,
    _reversed_axes,
    _odd_unit_strides,
]

LAYOUTS = {
    "aligned_projection": lambda call: _from_projection(call, 8, 4),
    "odd_width": lambda call: _from_projection(call, 0, 1),
    "odd_offset": lambda call: _from_projection(call, 1, 3),
    "aligned_padded_rows": lambda call: map_tensors(lambda x: _surrounded(x, 8, 8), call),
    "odd_padded_rows": lambda call: map_tensors(lambda x: _surrounded(x, 1, 2), call),
    "every_other_element": lambda call: map_tensors(_every_other_element, call),
    "reversed_axes": lambda call: map_tensors(_reversed_axes, call),
    "expanded_first_axis": lambda call: map_tensors(lambda x: x[:1].expand_as(x), call),
    "expanded_angles": lambda call: {**call, "angles": call["angles"][:, :, None].expand(-1, -1, 4, -1)},
    "odd_unit_strides": lambda call: map_tensors(_odd_unit_strides, call),
}


def strided_call(target, layout, rank, norm=True):
    batch = 1 if layout == "odd_unit_strides" else 2
    return LAYOUTS[layout](make_call(target, batch=batch, rank=rank, state=True, norm=norm))


def extreme_call(target, rank):
    """Every scale of decay, step and trapezoid within one tile."""
    call = make_call(target, seqlen=150, rank=rank, state=True)

    def sprinkle(name, values, share):
        x = call[name]
        picks = x.new_tensor(values)[torch.randint(len(values), x.shape, device=x.device)]
        call[name] = torch.where(torch.rand(x.shape, device=x.device) < share, picks, x)

    sprinkle("adt", [0.0, -1e-8, -5.0, -100.0, -1e4, -1e9, -math.inf], 0.2)
    sprinkle("dt", [0.0, 1e-6, 1.0, 20.0], 0.5)
    sprinkle("trap", [-50.0, 50.0], 0.3)
    return call


def far_apart_call(target, axis):
    """q, k, v and z as views whose later rows, along the batch or the tokens, lie past 2^31 elements."""
    call = make_call(target, batch=2 if axis == 0 else 1, seqlen=130)
    rows = call["v"].shape[axis]
    stride = (2**31 // (rows - 1 if axis == 0 else rows - 10) // 64 + 1) * 64
    room = sum(call[name].numel() for name in "qkvz")
    buffer, offset = call["v"].new_empty(stride * (rows - 1) + room), 0
    for name in "qkvz":
        x = call[name]
        strides = [stride if i == axis else step for i, step in enumerate(x.stride())]
        call[name] = buffer.as_strided(x.shape, strides, offset).copy_(x)
        offset += x.stride(axis)
    return call


def poison(named, token_span, value, sequence=None):
    """A copy of a packed call, or of its cotangents, with `value` in some tokens and in one sequence's state."""
    poisoned = {name: x.clone() for name, x in tensors_of(named).items()}
    for name, x in poisoned.items():
        if name in TOKEN_AXIS:
            x.transpose(1, TOKEN_AXIS[name])[:, token_span] = -value if name == "adt" else value
        elif "state." in name and sequence is not None:
            x[sequence] = value
    return poisoned


def other_sequences(results, token_span, sequence):
    """The results that belong to single sequences, with those of one sequence zeroed."""
    own = {name: x for name, x in results.items() if name in TOKEN_AXIS or "state." in name}
    return poison(own, token_span, 0.0, sequence)


def repeat_sequences(named, times, packed):
    """Repeat every sequence of a call or a result. Parameters stay as they are."""
    repeated = dict(named)
    for name in TOKEN_AXIS.keys() & named.keys():
        counts = [1] * named[name].dim()
        counts[TOKEN_AXIS[name] if packed else 0] = times
        repeated[name] = named[name].repeat(counts)
    if "cu_seqlens" in named:
        lengths = named["cu_seqlens"].diff().repeat(times)
        repeated["cu_seqlens"] = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return repeated


def in_two_runs(forward, cut):
    """`forward`, with the state handed over at token `cut`."""

    def run(return_state=False, **call):
        head, state = forward(**tokens(call, slice(cut)), return_state=True)
        tail, state = forward(**{**tokens(call, slice(cut, None)), "initial_state": state}, return_state=True)
        return (torch.cat([head, tail], 1), state) if return_state else torch.cat([head, tail], 1)

    return run


def seven_short_sequences(target, packed):
    """Repeated 10,000 times, they pass every 16-bit limit on a grid."""
    sizes = {"nheads": 1, "headdim": target.headdim, "d_state": target.d_state // 2}
    if packed:
        return make_call(target, lengths=(1, 3, 0, 2, 5, 1, 2), **sizes)
    return make_call(target, batch=7, seqlen=2, **sizes)


def million_token_call(target):
    sizes = {"headdim": 2, "d_state": 4, "chunk_size": 8} if target.device == "cpu" else {"d_state": 64}
    return make_call(target, batch=1, seqlen=2**20, nheads=1, decay=0.1, **sizes)


# Float64 on a million tokens at once would take tens of gigabytes.
MILLION_IN_PIECES = [slice(start, start + 2**16) for start in range(0, 2**20, 2**16)]
