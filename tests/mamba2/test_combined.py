"""The two combined entry points, against the same mixers written with the float64 references."""

import pytest
import torch
import torch.nn.functional as F
from support import m3
from support.family import F32, Op, bounds_of, check, normal, on_both, seq_idx_of, without

DIM, RANK, D_STATE, NHEADS, HEADDIM, NGROUPS = 16, 3, 4, 4, 4, 2


def inner_call(device, channels_last=True):
    def random(*shape):
        return normal(device, F32, *shape, std=0.5)

    xz = random(2, 11, 2 * DIM).mT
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
    u = m3.causal_conv1d_reference(x[:, :DIM], w["conv1d_weight"][:, 0], w["conv1d_bias"], activation="silu")
    low, *rest = torch.einsum("od,bdl->bol", w["x_proj_weight"], u).tensor_split([RANK, RANK + D_STATE], 1)
    B, C = (
        w[name] if name in w else part + (w[f"{name}_proj_bias"][:, None] if f"{name}_proj_bias" in w else 0)
        for name, part in zip("BC", [rest[0], rest[0] if rest[1].shape[1] == 0 else rest[1]])
    )
    y = m3.selective_scan_reference(u, w["delta_proj_weight"] @ low, A, B, C, D, x[:, DIM:], delta_bias, True)
    return F.linear(y.mT, w["out_proj_weight"], w["out_proj_bias"])


def split_call(device, batch=2):
    def random(*shape):
        return normal(device, F32, *shape, std=0.5)

    convolved = DIM + 2 * NGROUPS * D_STATE
    return {
        "x": random(batch, 11, DIM + convolved + NHEADS),
        "conv1d_weight": random(convolved, 4),
        "conv1d_bias": random(convolved),
        "dt_bias": random(NHEADS),
        "A": -random(NHEADS).exp(),
        "D": random(NHEADS, HEADDIM),
        "chunk_size": 8,
        "ngroups": NGROUPS,
    }


def exact_split(x, conv1d_weight, conv1d_bias, ngroups, rmsnorm_weight=None, norm_before_gate=True, **scan):
    z, xBC, dt = x.tensor_split([DIM, -NHEADS], 2)
    xBC = m3.causal_conv1d_reference(xBC.mT, conv1d_weight, conv1d_bias, scan.get("seq_idx"), activation="silu").mT
    x, B, C = (part.unflatten(2, (-1, 4)) for part in xBC.tensor_split([DIM, DIM + ngroups * D_STATE], 2))
    y, final = m3.mamba_chunk_scan_reference(x, dt, B=B, C=C, dt_softplus=True, **scan)
    if rmsnorm_weight is None:
        return y.flatten(2) * F.silu(z), final
    settings = {"group_size": DIM // ngroups, "norm_before_gate": norm_before_gate}
    return m3.rms_norm_reference(y.flatten(2), rmsnorm_weight, z=z, **settings), final


INNER = Op(lambda x, **call: m3.mamba_inner_fn(x, **call), exact_inner, inner_call, {})
SPLIT = Op(lambda x, **call: m3.mamba_split_conv1d_scan_combined(x, **call), exact_split, split_call, {})


@on_both
@pytest.mark.parametrize("channels_last", [True, False])
def test_mamba1_with_projection_biases(device, channels_last):
    biases = {f"{name}_proj_bias": normal(device, F32, D_STATE) for name in "BC"}
    check(INNER, {**inner_call(device, channels_last), **biases})


@on_both
@pytest.mark.parametrize("name", "BC")
@pytest.mark.parametrize("rows", [RANK + D_STATE, RANK + 2 * D_STATE])
def test_mamba1_with_a_constant(device, name, rows):
    call = inner_call(device)
    check(INNER, {**call, name: normal(device, F32, DIM, D_STATE), "x_proj_weight": call["x_proj_weight"][:rows]})


@on_both
@pytest.mark.parametrize("norm_before_gate", [None, True, False], ids=["no_norm", "norm_first", "gate_first"])
def test_mamba2_with_states_and_documents(device, norm_before_gate):
    call = split_call(device)
    call.update(initial_states=normal(device, F32, 2, NHEADS, HEADDIM, D_STATE), return_final_states=True)
    call.update(seq_idx=seq_idx_of([[4, 7], [11]], device), dt_limit=(0.3, 1.0))
    if norm_before_gate is not None:
        call.update(rmsnorm_weight=normal(device, F32, DIM), norm_before_gate=norm_before_gate)
    check(SPLIT, call)


@on_both
def test_mamba2_parts_documents_where_either_seq_idx_or_cu_seqlens_does(device):
    def exact(cu_seqlens, seq_idx, **call):
        return exact_split(**call, seq_idx=seq_idx_of([[3, 4, 4]], device))

    packing = {"cu_seqlens": bounds_of([3, 0, 8], device), "seq_idx": seq_idx_of([[7, 4]], device)}
    check(SPLIT._replace(reference=exact), {**split_call(device, batch=1), **packing, "return_final_states": True})


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        (INNER, {"A": torch.ones(DIM, D_STATE, dtype=torch.complex64)}, "A: expected a real dtype"),
        (INNER, {"checkpoint_lvl": 1}, "checkpoint_lvl: expected 0"),
        (INNER, {"x": torch.ones(2, DIM, 11)}, "xz: expected 2 dim = 32 channels"),
        (INNER, {"conv1d_weight": torch.ones(DIM, 4)}, r"conv1d_weight: expected shape \(dim, 1, W\)"),
        (INNER, {"x_proj_weight": torch.ones(10, DIM)}, r"x_proj_weight: expected shape \(11, 16\), got \(10, 16\)"),
        (INNER, {"B": torch.ones(DIM, D_STATE), "B_proj_bias": torch.ones(D_STATE)}, "B: expected neither"),
        (SPLIT, {"D": torch.ones(NHEADS)}, "headdim: expected a number"),
        (SPLIT, {"x": torch.ones(2, 11, 50)}, "zxbcdt: expected 52 channels, got 50"),
        (SPLIT, {"ngroups": 3}, "conv1d_weight: expected H P"),
        (SPLIT, {"outproj_bias": torch.ones(5)}, "outproj_bias: expected outproj_weight"),
        (SPLIT, {"activation": "gelu"}, "activation: expected"),
    ],
)
def test_mistakes(op, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        op.run(**{**op.make_call("cpu"), **changes})


def test_the_layer_classes_refuse_what_they_cannot_honour():
    inner, split = inner_call("cpu"), split_call("cpu")
    with pytest.raises(ValueError, match="seq_idx: the Mamba-1 scan cannot keep packed documents apart"):
        m3.layers.mamba_inner_fn()(inner["x"], **without(inner, "x"), seq_idx=seq_idx_of([[11], [11]], "cpu"))
    with pytest.raises(ValueError, match="state_dtype: this operator does not support it"):
        m3.layers.mamba_split_conv1d_scan_combined()(split["x"], **without(split, "x"), state_dtype=torch.bfloat16)
