"""`Block`, `GatedMLP`, the norms as modules, and the parts of `Mamba3` that a rewritten `forward` uses."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import CPU, m3
from support.layer import make_layer
from support.modules import WIDTH, assert_near, everywhere, exact, in_float64, make_mixer
from torch import nn


def perturbed(module):
    for parameter in module.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return module


def normed(norm, x, size=None):
    groups = x.double().cpu().unflatten(-1, (-1, size or x.shape[-1]))
    y = (F.rms_norm if norm.bias is None else F.layer_norm)(groups, groups.shape[-1:], eps=norm.eps).flatten(-2)
    return y * norm.weight.cpu() + (0 if norm.bias is None else norm.bias.cpu())


@everywhere
@pytest.mark.parametrize("norm", [m3.RMSNorm, nn.LayerNorm])
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_block_leaves_its_last_sum_to_the_next(device, dtype, norm, is_fused):
    factory = {"device": device, "dtype": dtype}
    parts = lambda dim: make_mixer("mha", **factory), partial(m3.GatedMLP, **factory)
    block = m3.Block(WIDTH, *parts, lambda dim: perturbed(norm(dim, **factory)), is_fused, residual_in_fp32=True)
    wide, (x, residual) = in_float64(block), torch.randn(2, 2, 9, WIDTH, **factory)
    branch, stream = block(x, residual.float())
    wanted = x.double().cpu() + residual.cpu()
    wanted = wanted + exact(wide.mixer, normed(wide.norm, wanted))
    value, gate = wide.mlp.fc1(normed(wide.norm2, wanted)).split(256, 2)
    assert (branch.dtype, stream.dtype) == (dtype, torch.float32)
    assert_near({"stream": (stream, wanted), "branch": (branch, wide.mlp.fc2(value * F.silu(gate)))}, dtype)


def test_a_fused_block_refuses_a_norm_that_it_would_not_call():
    with pytest.raises(TypeError, match=r"^norm_cls: "):
        m3.Block(8, m3.Mamba, nn.Identity, nn.BatchNorm1d, fused_add_norm=True)


@pytest.mark.parametrize("activation", [F.silu, F.gelu, nn.PReLU()])
def test_an_mlp_takes_any_activation(activation):
    mlp, x = m3.GatedMLP(6, 9, 5, activation, bias=True, multiple_of=4), torch.randn(3, 6)
    value, gate = mlp.fc1(x).split(12, 1)
    assert mlp.activation is activation
    torch.testing.assert_close(mlp(x), mlp.fc2(value * activation(gate)))


@everywhere
@pytest.mark.parametrize("cls", [m3.RMSNormGated, m3.LayerNormGated])
def test_gated_norms(device, dtype, cls):
    norm, (x, z) = (
        perturbed(cls(32, group_size=16, device=device, dtype=dtype)),
        torch.randn(2, 5, 32).to(device, dtype),
    )
    gate = F.silu(z.double())
    pairs = {"after": (norm(x, z), normed(norm, x, 16) * gate.cpu()), "without": (norm(x), normed(norm, x, 16))}
    norm.norm_before_gate = False
    assert_near({**pairs, "before": (norm(x, z.float()), normed(norm, x * gate, 16))}, dtype)


def test_rms_norm_drops_only_the_branch_and_only_in_training():
    norm, x, residual = perturbed(m3.RMSNorm(64, dropout_p=0.5)), torch.ones(4, 64), torch.full((4, 64), 10.0)
    y, stream = norm(x, residual, prenorm=True)
    assert stream.unique().tolist() == [10, 12]
    assert_near({"y": (y, normed(norm, stream)), "eval": (norm.eval()(x, residual), normed(norm, x + 10))}, x.dtype)


def test_mamba3_has_the_official_norms_and_attributes():
    layer, params = make_layer(CPU, is_outproj_norm=True, d_state=18), m3.InferenceParams(4, 2)
    B, (y, z) = torch.randn(3, 18), torch.randn(2, 3, layer.d_inner)
    pairs = {"B": (layer.B_norm(B), normed(layer.B_norm, B)), "C": (layer.C_norm(B), normed(layer.C_norm, B))}
    assert_near({**pairs, "y": (layer.norm(y, z), normed(layer.norm, y, layer.headdim) * F.silu(z))}, y.dtype)
    assert (layer.split_tensor_size, layer.rotary_dim_divisor, layer.B_norm.bias) == (8, 4, None)
    assert layer._get_states_from_cache(params, 2) is params.key_value_memory_dict[0]

    del layer.norm.group_size  # as release 1.0.0 stored it
    layer.__setstate__({})
    assert layer.norm.group_size == layer.headdim
