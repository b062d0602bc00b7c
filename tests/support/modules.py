"""`Mamba`, `Mamba2` and `MHA` in small, and what each computes, token by token in float64."""

import copy
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from .bounds import is_within
from .comparison import errors
from .package import m3

WIDTH = 64
ATTENTION = {"num_heads": 4, "num_heads_kv": 2, "causal": True, "d_conv": 4, "rotary_emb_dim": 8}
MAMBA2 = {"d_state": 16, "headdim": 16}
MIXERS = {
    "mamba": ("Mamba", {}),
    "mamba-odd": ("Mamba", {"d_state": 3, "d_conv": 1, "dt_rank": 5, "bias": True, "conv_bias": False}),
    "mamba-unfused": ("Mamba", {"use_fast_path": False, "d_conv": 6, "expand": 1.5}),
    "mamba2": ("Mamba2", MAMBA2),
    "mamba2-mlp": ("Mamba2", {**MAMBA2, "d_ssm": 64, "ngroups": 2, "norm_before_gate": True, "dt_limit": (0.01, 0.05)}),
    "mamba2-bare": ("Mamba2", {**MAMBA2, "rmsnorm": False, "D_has_hdim": True, "bias": True, "d_state": 1}),
    "mamba2-unfused": ("Mamba2", {**MAMBA2, "use_mem_eff_path": False, "d_ssm": 96}),
    "mha": ("MHA", ATTENTION),
    "mha-mlp": ("MHA", {**ATTENTION, "d_conv": 0, "mlp_dim": 1, "rotary_emb_dim": 16, "rotary_emb_interleaved": True}),
    "mha-plain": ("MHA", {"num_heads": 3, "head_dim": 12, "causal": True, "softmax_scale": 0.5}),
}
PLACES = [
    pytest.param("cpu", torch.float32, id="cpu"),
    pytest.param("cuda", torch.float32, marks=pytest.mark.gpu, id="cuda-float32"),
    pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu, id="cuda-bfloat16"),
]
everywhere = pytest.mark.parametrize("device, dtype", PLACES)


def make_mixer(kind, device="cpu", dtype=torch.float32, **changes):
    name, settings = MIXERS[kind]
    mixer = getattr(m3, name)(WIDTH, **{**settings, "layer_idx": 0, **changes}, device=device, dtype=dtype)
    for name, parameter in mixer.named_parameters():
        if name in ("D", "norm.weight"):
            parameter.data += 0.3 * torch.randn_like(parameter)
    return mixer


def random_input(mixer, *shape):
    weight = mixer.in_proj.weight
    return torch.randn(*shape, WIDTH, device=weight.device, dtype=weight.dtype)


def bounds_of(lengths, device):
    return torch.tensor([0, *accumulate(lengths)], device=device)


def numbers_of(lengths, device):
    """A row of `seq_idx` in which numbers come back."""
    return torch.tensor([index % 2 for index, length in enumerate(lengths) for _ in range(length)], device=device)


def in_float64(module):
    return copy.deepcopy(module).to("cpu", torch.float64)


def exact(mixer, u):
    """For a mixer from `in_float64`."""
    return {m3.Mamba: _mamba, m3.Mamba2: _mamba2, m3.MHA: _attention}[type(mixer)](mixer, u.to("cpu", torch.float64))


def exact_apart(mixer, row, lengths):
    return torch.cat([exact(mixer, piece[None])[0] for piece in row.split(lengths) if len(piece)])


def assert_near(pairs, dtype, kind="output", subject="layer"):
    found = errors([(got.cpu(), want.cpu()) for got, want in pairs.values()])
    device = next(iter(pairs.values()))[0].device
    assert not {name: x for name, x in zip(pairs, found) if not is_within(x, subject, dtype, kind, device)}


def _convolved(conv1d, x):
    return conv1d(x.mT)[:, :, : x.shape[1]].mT


def _mamba(layer, u):
    x, z = layer.in_proj(u).chunk(2, 2)
    x = F.silu(_convolved(layer.conv1d, x))
    dt, B, C = layer.x_proj(x).split([layer.dt_rank, layer.d_state, layer.d_state], 2)
    dt, state, outputs = F.softplus(layer.dt_proj(dt))[..., None], 0, []
    for t in range(u.shape[1]):
        state = (-dt[:, t] * layer.A_log.exp()).exp() * state + dt[:, t] * x[:, t, :, None] * B[:, t, None]
        outputs.append((state * C[:, t, None]).sum(2))
    return layer.out_proj((torch.stack(outputs, 1) + layer.D * x) * F.silu(z))


def _mamba2(layer, u):
    H, G, N, M, width = layer.nheads, layer.ngroups, layer.d_state, layer.d_inner - layer.d_ssm, layer.d_ssm
    gate, values, z, xBC, dt = layer.in_proj(u).split([M, M, width, width + 2 * G * N, H], 2)
    x, B, C = F.silu(_convolved(layer.conv1d, xBC)).split([width, G * N, G * N], 2)
    x = x.unflatten(2, (H, -1))
    B, C = [side.unflatten(2, (G, 1, N)).repeat_interleave(H // G, 2) for side in (B, C)]
    dt, state, outputs = F.softplus(dt + layer.dt_bias).clamp(*layer.dt_limit)[..., None, None], 0, []
    for t in range(u.shape[1]):
        state = (-dt[:, t] * layer.A_log.exp()[:, None, None]).exp() * state + dt[:, t] * x[:, t, :, :, None] * B[:, t]
        outputs.append((state * C[:, t]).sum(3))
    y, is_gated_last = (torch.stack(outputs, 1) + layer.D.view(H, -1) * x).flatten(2), layer.norm_before_gate
    y = y if is_gated_last else y * F.silu(z)
    if layer.rmsnorm:
        y = F.rms_norm(y.unflatten(2, (G, -1)), [width // G], eps=1e-5).flatten(2) * layer.norm.weight
    return layer.out_proj(torch.cat([F.silu(gate) * values, y * F.silu(z) if is_gated_last else y], 2))


def _attention(layer, u):
    H, G, D, S = layer.num_heads, layer.num_heads_kv, layer.head_dim, u.shape[1]
    qkv, values, gate = layer.in_proj(u).split([(H + 2 * G) * D, *[layer.mlp_dim // 2] * 2], 2)
    q, k, v = (_convolved(layer.conv1d, qkv) if layer.d_conv else qkv).unflatten(2, (-1, D)).split([H, G, G], 2)
    if layer.rotary_emb_dim:
        half, turn = layer.rotary_emb_dim // 2, torch.eye(D, dtype=u.dtype).repeat(S, 1, 1)
        for pair in range(half):
            a, b = (2 * pair, 2 * pair + 1) if layer.rotary_emb.interleaved else (pair, pair + half)
            angle = torch.arange(S, dtype=u.dtype) / layer.rotary_emb.base ** (pair / half)
            turn[:, a, a], turn[:, a, b], turn[:, b, a], turn[:, b, b] = (
                angle.cos(),
                -angle.sin(),
                angle.sin(),
                angle.cos(),
            )
        q, k = [torch.einsum("sij,bshj->bshi", turn, x) for x in (q, k)]
    scores = torch.einsum("bshd,bthd->bhst", q, k.repeat_interleave(H // G, 2)) * (layer.softmax_scale or D**-0.5)
    scores = scores + torch.full((S, S), -torch.inf).triu(1) if layer.causal else scores
    y = torch.einsum("bhst,bthd->bshd", scores.softmax(3), v.repeat_interleave(H // G, 2))
    return layer.out_proj(torch.cat([y.flatten(2), values * F.silu(gate)], 2))
