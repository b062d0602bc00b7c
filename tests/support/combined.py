"""Random calls of the two combined entry points, and the same mixers written with the float64 references."""

import torch
import torch.nn.functional as F

from .family import F32, Op, normal
from .package import m3

DIM, RANK, D_STATE, NHEADS, HEADDIM, NGROUPS = 16, 3, 4, 4, 4, 2


def inner_call(device, channels_last=True, batch=2):
    def random(*shape):
        return normal(device, F32, *shape, std=0.5)

    xz = random(batch, 11, 2 * DIM).mT
    return {
        "x": xz if channels_last else xz.contiguous(),
        "conv1d_weight": random(DIM, 1, 4),
        "conv1d_bias": random(DIM),
        "x_proj_weight": random(RANK + 2 * D_STATE, DIM),
        "delta_proj_weight": random(DIM, RANK),
        "out_proj_weight": random(5, DIM),
        "out_proj_bias": random(5),
        "A": -random(DIM, D_STATE).exp(),
        "D": random(DIM),
        "delta_bias": random(DIM),
    }


def exact_inner(x, A, D, delta_bias, **w):
    packing = {name: w.get(name) for name in ("seq_idx", "cu_seqlens")}
    u = m3.causal_conv1d_reference(x[:, :DIM], w["conv1d_weight"][:, 0], w["conv1d_bias"], activation="silu", **packing)
    low, *rest = torch.einsum("od,bdl->bol", w["x_proj_weight"], u).tensor_split([RANK, RANK + D_STATE], 1)
    B, C = (
        w[name] if name in w else part + (w[f"{name}_proj_bias"][:, None] if f"{name}_proj_bias" in w else 0)
        for name, part in zip("BC", [rest[0], rest[0] if rest[1].shape[1] == 0 else rest[1]])
    )
    y = m3.selective_scan_reference(
        u, w["delta_proj_weight"] @ low, A, B, C, D, x[:, DIM:], delta_bias, True, **packing
    )
    return F.linear(y.mT, w["out_proj_weight"], w["out_proj_bias"])


def split_call(device, batch=2, mlp=0):
    def random(*shape):
        return normal(device, F32, *shape, std=0.5)

    convolved = DIM + 2 * NGROUPS * D_STATE
    return {
        "x": random(batch, 11, 2 * mlp + DIM + convolved + NHEADS),
        "conv1d_weight": random(convolved, 4),
        "conv1d_bias": random(convolved),
        "dt_bias": random(NHEADS),
        "A": -random(NHEADS).exp(),
        "D": random(NHEADS, HEADDIM),
        "chunk_size": 8,
        "ngroups": NGROUPS,
    }


def exact_split(x, conv1d_weight, conv1d_bias, ngroups, rmsnorm_weight=None, norm_before_gate=True, **scan):
    outproj_weight, mlp = scan.pop("outproj_weight", None), (x.shape[2] - DIM - len(conv1d_weight) - NHEADS) // 2
    gate, values, z, xBC, dt = x.split([mlp, mlp, DIM, len(conv1d_weight), NHEADS], 2)
    xBC = m3.causal_conv1d_reference(xBC.mT, conv1d_weight, conv1d_bias, scan.get("seq_idx"), activation="silu").mT
    x, B, C = (part.unflatten(2, (-1, 4)) for part in xBC.tensor_split([DIM, DIM + ngroups * D_STATE], 2))
    y, final = m3.mamba_chunk_scan_reference(x, dt, B=B, C=C, dt_softplus=True, **scan)
    settings = {"z": z, "group_size": DIM // ngroups, "norm_before_gate": norm_before_gate}
    y = y.flatten(2)
    y = y * F.silu(z) if rmsnorm_weight is None else m3.rms_norm_reference(y, rmsnorm_weight, **settings)
    y = torch.cat([F.silu(gate) * values, y], 2)
    return y if outproj_weight is None else F.linear(y, outproj_weight), final


INNER = Op(lambda x, **call: m3.mamba_inner_fn(x, **call), exact_inner, inner_call, {})
SPLIT = Op(lambda x, **call: m3.mamba_split_conv1d_scan_combined(x, **call), exact_split, split_call, {})
