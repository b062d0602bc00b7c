"""Random calls of the scan, and ways to take them apart. A call is a dictionary of `forward`'s arguments."""

import itertools

import torch
import torch.nn.functional as F

from .package import m3

TOKEN_AXIS = {"q": 1, "k": 1, "v": 1, "z": 1, "angles": 1, "adt": 2, "dt": 2, "trap": 2, "y": 1}
OPTIONAL_TENSORS = ("q_bias", "k_bias", "angles", "mimo_v", "mimo_z", "mimo_o", "z", "D", "norm_weight")


def make_call(
    target,
    *,
    batch=2,
    seqlen=70,
    lengths=None,
    nheads=4,
    ngroups=1,
    rank=None,
    headdim=None,
    d_state=None,
    num_angles=None,
    per_head_angles=False,
    per_channel_skip=False,
    options=("q_bias", "k_bias", "angles", "mimo_v", "mimo_z", "mimo_o", "z", "D"),
    norm=False,
    state=False,
    decay=1.0,
    dtype=None,
    side_dtype=None,
    parameter_dtype=None,
    ssm_dtype=None,
    state_kv_dtype=None,
    index_dtype=torch.int32,
    **settings,
):
    """Random arguments, on the scale of a layer early in training. A `rank` of None is SISO; `lengths` packs."""
    dtype, headdim, d_state = dtype or target.dtype, headdim or target.headdim, d_state or target.d_state
    real = torch.promote_types(dtype, torch.float32)
    parameter_dtype = parameter_dtype or real
    num_angles = d_state // 4 if num_angles is None else num_angles
    ranks = () if rank is None else (rank,)
    if lengths is not None:
        batch, seqlen = 1, sum(lengths)

    def normal(*shape, mean=0.0, std=1.0, dtype=dtype):
        return (mean + std * torch.randn(shape, device=target.device, dtype=real)).to(dtype)

    def parameter(*shape, mean=1.0):
        return normal(nheads, *shape, mean=mean, std=0.4 * mean, dtype=parameter_dtype)

    # From heads that remember hundreds of tokens to heads that remember ten.
    dt_bias = torch.linspace(-6, -2, nheads, device=target.device)[:, None]
    dt = F.softplus(normal(batch, nheads, seqlen, dtype=real) + dt_bias)
    call = {
        "q": normal(batch, seqlen, *ranks, ngroups, d_state),
        "k": normal(batch, seqlen, *ranks, ngroups, d_state),
        "v": normal(batch, seqlen, nheads, headdim),
        "adt": (-decay * dt * F.softplus(normal(batch, nheads, seqlen, dtype=real))).to(side_dtype or real),
        "dt": dt.to(side_dtype or real),
        "trap": normal(batch, nheads, seqlen, dtype=side_dtype or dtype),
    }
    angle_heads = (nheads,) if per_head_angles else ()
    optional = {
        "q_bias": parameter(*ranks, d_state),
        "k_bias": parameter(*ranks, d_state),
        "angles": normal(batch, seqlen, *angle_heads, num_angles, dtype=side_dtype or dtype),
        "z": normal(batch, seqlen, nheads, headdim),
        "D": parameter(headdim) if per_channel_skip else parameter(),
        "norm_weight": parameter(headdim),
    }
    if rank is not None:
        optional["mimo_v"] = parameter(rank, headdim, mean=1 / rank)
        optional["mimo_z"] = parameter(rank, headdim)
        optional["mimo_o"] = parameter(rank, headdim, mean=1 / rank)
    call.update({name: x for name, x in optional.items() if name in options or (norm and name == "norm_weight")})

    if lengths is not None:
        call["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(lengths)], dtype=index_dtype, device=target.device)
    if state:
        n = batch if lengths is None else len(lengths)
        call["initial_state"] = m3.State(
            6.28 * torch.rand(n, nheads, num_angles if "angles" in call else 0, device=target.device, dtype=real),
            normal(n, nheads, headdim, d_state, std=0.3, dtype=ssm_dtype or real),
            normal(n, rank or 1, nheads, d_state, dtype=state_kv_dtype or dtype),
            normal(n, nheads, headdim, dtype=state_kv_dtype or dtype),
        )
    return {**call, **settings}


def plan_for(op, target, call):
    q, v = call["q"], call["v"]
    return m3.dispatch(
        op,
        batch=v.shape[0],
        seqlen=v.shape[1],
        sequences=len(call["cu_seqlens"]) - 1 if "cu_seqlens" in call else None,
        nheads=v.shape[2],
        ngroups=q.shape[-2],
        headdim=v.shape[3],
        d_state=q.shape[-1],
        num_angles=call["angles"].shape[-1] if "angles" in call else 0,
        mimo_rank=q.shape[2] if q.dim() == 5 else 1,
        dtype=v.dtype,
        device=v.device,
        path=target.path,
    )


def named_state(prefix, state):
    return {} if state is None else {f"{prefix}.{name}": part for name, part in zip(m3.State._fields, state)}


def tensors_of(call):
    """The floating-point tensors of a call by name, the parts of its initial state among them."""
    plain = {name: x for name, x in call.items() if isinstance(x, torch.Tensor) and x.is_floating_point()}
    return {**plain, **named_state("initial_state", call.get("initial_state"))}


def with_tensors(call, tensors):
    """A copy of the call in which `tensors`, named as `tensors_of` names them, replace its own."""
    merged = {**tensors_of(call), **tensors}
    if call.get("initial_state") is not None:
        merged["initial_state"] = m3.State(*(merged.pop(f"initial_state.{name}") for name in m3.State._fields))
    return {**call, **merged}


def map_tensors(function, call):
    return with_tensors(call, {name: function(x) for name, x in tensors_of(call).items()})


def tokens(named, index):
    """Index the token axis of a call or a result. An integer gives the arguments of `step`."""
    return {
        name: x[(slice(None),) * TOKEN_AXIS[name] + (index,)] if name in TOKEN_AXIS else x for name, x in named.items()
    }


def rows(named, index):
    """Index the batch axis of a dense call or its results."""
    return with_tensors(
        named, {name: x[index] for name, x in tensors_of(named).items() if name in TOKEN_AXIS or "state." in name}
    )


def without(named, *names):
    return {name: x for name, x in named.items() if name not in names}
