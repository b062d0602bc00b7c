"""The operators under the official names, and `kernelize`."""

import inspect

import pytest
import torch
from kernels import LocalLayerRepository, Mode, kernelize, use_kernel_forward_from_hub, use_kernel_mapping
from support import CPU, HOPPER, VARIANT, assert_close, exact, m3, make_call, named_state, on, outputs, without
from support.layer import assert_results, exact_results, make_input, make_layer, results_of
from torch import nn

SHARED = {
    "Q": "q",
    "K": "k",
    "V": "v",
    "ADT": "adt",
    "DT": "dt",
    "Trap": "trap",
    "Q_bias": "q_bias",
    "K_bias": "k_bias",
}
SISO = {**SHARED, "Angles": "angles", "D": "D", "Z": "z"}
MIMO = {**SHARED, "MIMO_V": "mimo_v", "MIMO_Z": "mimo_z", "MIMO_Out": "mimo_o", "Angles": "angles", "D": "D", "Z": "z"}
OFFICIAL_FIELDS = {
    *("d_model", "d_state", "expand", "headdim", "chunk_size", "layer_idx", "A_floor", "is_outproj_norm", "is_mimo"),
    *("mimo_rank", "fuse_pregate_headwise_norm", "d_inner", "nheads", "num_bc_heads", "num_rope_angles"),
}


def arguments(names, call):
    return {official: call.get(name) for official, name in names.items()}


@on(CPU, HOPPER)
def test_siso_combined(target):
    call = make_call(target, lengths=[30, 5], per_head_angles=True, state=True)
    given = arguments(SISO, call)
    angle, ssm, k, v = call["initial_state"]
    y, *state = m3.mamba3_siso_combined(*given.values(), (angle, ssm, k[:, 0], v), 64, True, call["cu_seqlens"])
    assert state[2].shape == (2, 4, target.d_state)
    state[2] = state[2][:, None]
    assert_close({"y": y, **named_state("state", state)}, outputs(exact, call), target.dtype)

    want = exact(**without(call, "initial_state", "cu_seqlens"))
    for states in (None, (None,) * 4):
        assert_close({"y": m3.mamba3_siso_combined(**given, Input_States=states)}, {"y": want}, target.dtype)


@on(CPU, HOPPER)
def test_mimo(target):
    call = make_call(target, lengths=[30, 5], rank=4, per_head_angles=True, norm=True, norm_eps=0.1)
    given = [*arguments(MIMO, call).values(), 16, 4, target.dtype]
    y, *state = m3.mamba3_mimo(*given, True, call["cu_seqlens"], True, call["norm_weight"].flatten(), 0.1)
    assert_close({"y": y, **named_state("state", state)}, outputs(exact, call), target.dtype)


@pytest.mark.parametrize("fuse, has_weight", [(False, True), (True, False)])
def test_mimo_normalises_only_when_told_to(fuse, has_weight):
    call = make_call(CPU, seqlen=9, rank=2, per_head_angles=True)
    ones = torch.ones(4, CPU.headdim)
    y = m3.mamba3_mimo(
        **arguments(MIMO, call),
        chunk_size=16,
        rotary_dim_divisor=4,
        dtype=CPU.dtype,
        fuse_pregate_headwise_rms_norm=fuse,
        outproj_norm_weight=ones if has_weight else None,
    )
    assert_close({"y": y}, {"y": exact(**call, norm_weight=ones if fuse else None)}, CPU.dtype)


def test_mimo_keeps_its_ranks_without_a_down_projection():
    call = without(make_call(CPU, seqlen=9, rank=2, per_head_angles=True), "mimo_o", "z")
    y = m3.mamba3_mimo(*arguments(MIMO, call).values(), 16, 4, CPU.dtype)
    assert y.shape == (2, 9, 2, 4, CPU.headdim)
    assert_close({"y": y}, {"y": exact(**call)}, CPU.dtype)


def test_mistakes_are_named():
    call = make_call(CPU, seqlen=4, rank=2)
    given = arguments(MIMO, call).values()
    with pytest.raises(ValueError, match=r"^Angles: expected"):
        m3.mamba3_mimo(*given, 16, 2, CPU.dtype)
    with pytest.raises(TypeError, match=r"^dtype: expected"):
        m3.mamba3_mimo(*given, 16, 4, torch.bfloat16)
    with pytest.raises(ValueError, match=r"^Q: expected shape \(B, S, G, N\)"):
        m3.mamba3_siso_combined(**arguments(SISO, call))


@pytest.mark.parametrize("name, names, rank", [("mamba3_siso_combined", SISO, None), ("mamba3_mimo", MIMO, 2)])
def test_an_operator_is_also_a_layer(name, names, rank):
    function, layer = getattr(m3, name), getattr(m3.layers, name)()
    assert inspect.signature(layer.forward) == inspect.signature(function)
    given = [*arguments(names, make_call(CPU, seqlen=4, rank=rank)).values(), *([16, 4, CPU.dtype] if rank else [])]
    assert torch.equal(layer(*given), function(*given))


@use_kernel_forward_from_hub("Mamba3")
class Foreign(nn.Module):
    """Has the parameters and fields of the official layer, and nothing of ours."""

    def __init__(self, layer):
        super().__init__()
        for name, part in [*layer.named_parameters(recurse=False), *layer.named_children()]:
            setattr(self, name, part)
        for name in OFFICIAL_FIELDS:
            setattr(self, name, getattr(layer, name))

    def forward(self, u, seq_idx=None, cu_seqlens=None, inference_params=None):
        raise AssertionError("the forward was not replaced")


@pytest.mark.kernels_ci
@on(CPU, HOPPER)
def test_kernelize_replaces_the_forward(target):
    layer = make_layer(target, rank=2, is_outproj_norm=True)
    repository = LocalLayerRepository(VARIANT, layer_name="Mamba3")
    with use_kernel_mapping({"Mamba3": {target.device: repository}}, inherit_mapping=False):
        module = kernelize(Foreign(layer), mode=Mode.TRAINING | Mode.TORCH_COMPILE, use_fallback=False)
    u, dy = make_input(layer, 2, 20), make_input(layer, 2, 20)
    assert_results(results_of(module, module, u, dy), exact_results(layer, u, dy), target.dtype)
