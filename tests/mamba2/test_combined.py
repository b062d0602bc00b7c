"""The two combined entry points, against the same mixers written with the float64 references."""

import pytest
import torch
from support import m3
from support.combined import D_STATE, DIM, HEADDIM, INNER, NHEADS, RANK, SPLIT, exact_split, inner_call, split_call
from support.family import F32, bounds_of, check, normal, on_both, seq_idx_of, without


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


@on_both
@pytest.mark.parametrize("checkpoint_lvl", [0, 1])
@pytest.mark.parametrize("mark", ["seq_idx", "cu_seqlens"])
def test_mamba1_with_documents(device, mark, checkpoint_lvl):
    marks = {"seq_idx": seq_idx_of([[3, 1, 7]], device), "cu_seqlens": bounds_of([3, 0, 6], device)}
    check(INNER, {**inner_call(device, batch=1), mark: marks[mark], "checkpoint_lvl": checkpoint_lvl})


@on_both
@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize("has_outproj", [False, True])
def test_mamba2_beside_a_gated_mlp(device, has_norm, has_outproj):
    call = {**split_call(device, mlp=3), "return_final_states": True}
    call["rmsnorm_weight"] = normal(device, F32, DIM) if has_norm else None
    call["outproj_weight"] = normal(device, F32, 5, 3 + DIM) if has_outproj else None
    check(SPLIT, call)


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        (INNER, {"A": torch.ones(DIM, D_STATE, dtype=torch.complex64)}, "A: expected a real dtype"),
        (INNER, {"checkpoint_lvl": 2}, "checkpoint_lvl: expected 0 or 1"),
        (INNER, {"x": torch.ones(2, DIM, 11)}, "xz: expected 2 dim = 32 channels"),
        (INNER, {"conv1d_weight": torch.ones(DIM, 4)}, r"conv1d_weight: expected shape \(dim, 1, W\)"),
        (INNER, {"x_proj_weight": torch.ones(10, DIM)}, r"x_proj_weight: expected shape \(11, 16\), got \(10, 16\)"),
        (INNER, {"B": torch.ones(DIM, D_STATE), "B_proj_bias": torch.ones(D_STATE)}, "B: expected neither"),
        (SPLIT, {"D": torch.ones(NHEADS)}, "headdim: expected a number"),
        (SPLIT, {"x": torch.ones(2, 11, 50)}, "zxbcdt: expected 52 channels, or an even number more, got 50"),
        (SPLIT, {"x": torch.ones(2, 11, 53)}, "zxbcdt: expected 52 channels, or an even number more, got 53"),
        (SPLIT, {"state_dtype": torch.int8}, "state_dtype: expected dtype"),
        (SPLIT, {"ngroups": 3}, "conv1d_weight: expected H P"),
        (SPLIT, {"outproj_bias": torch.ones(5)}, "outproj_bias: expected outproj_weight"),
        (SPLIT, {"activation": "gelu"}, "activation: expected"),
    ],
)
def test_mistakes(op, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        op.run(**{**op.make_call("cpu"), **changes})


def test_the_layer_classes_pass_their_options_on():
    inner, split = {**inner_call("cpu"), "seq_idx": seq_idx_of([[4, 7], [11]], "cpu")}, split_call("cpu")
    assert torch.equal(m3.layers.mamba_inner_fn()(inner["x"], **without(inner, "x")), INNER.run(**inner))
    with pytest.raises(TypeError, match="state_dtype: expected dtype"):
        m3.layers.mamba_split_conv1d_scan_combined()(split["x"], **without(split, "x"), state_dtype=torch.int8)
