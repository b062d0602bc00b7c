"""Layers with every parameter perturbed, and the same layers in float64, written out on top of `m3.reference`."""

import math

import torch
import torch.nn.functional as F

from .bounds import BOUNDS, is_within, precision_of
from .comparison import error
from .package import m3
from .targets import CPU, KERNELS

EVERYWHERE = (CPU, *KERNELS)


def make_layer(target, nheads=8, rank=None, d_model=32, **settings):
    defaults = {"headdim": target.headdim, "d_state": target.d_state, "dtype": target.dtype, "path": target.path}
    settings = {**defaults, "device": target.device, "layer_idx": 0, **settings}
    expand = nheads * settings["headdim"] / d_model
    layer = m3.Mamba3(d_model, expand=expand, is_mimo=rank is not None, mimo_rank=rank or 1, **settings)
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            if "proj" not in name and name != "dt_bias":
                parameter.mul_(1 + 0.3 * torch.randn_like(parameter))
    return layer


def make_input(layer, *shape):
    weight = layer.in_proj.weight
    return torch.randn(*shape, layer.d_model, device=weight.device, dtype=weight.dtype)


def exact_layer(layer, u, weights=None, **call):
    """Returns the output and the state. `weights` stand in for the layer's parameters."""
    w = weights or {name: parameter.detach().double() for name, parameter in layer.named_parameters()}
    H, P, N, R, G = layer.nheads, layer.headdim, layer.d_state, layer.mimo_rank, layer.num_bc_heads
    widths = [H * P, H * P, R * G * N, R * G * N, H, H, H, layer.num_rope_angles]
    z, x, B, C, dt, A, trap, angles = F.linear(u.double(), w["in_proj.weight"]).split(widths, -1)
    shape = (R, G, N) if layer.is_mimo else (G, N)
    dt = F.softplus(dt + w["dt_bias"])
    rate = F.softplus(A) if layer.A_activation == "softplus" else A.relu() + 1 / (1 + (-A).relu())
    y, state = m3.reference(
        F.rms_norm(C.unflatten(-1, shape), (N,), w["C_norm.weight"], layer.C_norm.eps),
        F.rms_norm(B.unflatten(-1, shape), (N,), w["B_norm.weight"], layer.B_norm.eps),
        x.unflatten(-1, (H, P)),
        (-rate.clamp_min(layer.A_floor) * dt).mT,
        dt.mT,
        trap.mT,
        q_bias=w["C_bias"],
        k_bias=w["B_bias"],
        angles=angles,
        mimo_v=w.get("mimo_x"),
        mimo_z=w.get("mimo_z"),
        mimo_o=w.get("mimo_o"),
        z=z.unflatten(-1, (H, P)),
        D=w["D"],
        norm_weight=w.get("norm.weight"),
        return_state=True,
        **call,
    )
    return F.linear(y.flatten(2), w["out_proj.weight"]), state


def results_of(run, layer, u, dy):
    """The output of `run(u)`, and the gradients of u and of the layer's trainable parameters."""
    leaves = {"u": u.detach().requires_grad_(), **{name: x for name, x in layer.named_parameters() if x.requires_grad}}
    y = run(leaves["u"])
    return {"y": y.detach(), **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy.to(y.dtype))))}


def exact_results(layer, u, dy, **call):
    weights = {name: x.detach().double().requires_grad_() for name, x in layer.named_parameters()}
    leaves = {"u": u.detach().double().requires_grad_(), **weights}
    y, _ = exact_layer(layer, leaves["u"], weights, **call)
    return {"y": y.detach(), **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy.double())))}


def assert_results(got, want, dtype):
    assert got.keys() == want.keys()
    too_large = {}
    for name, x in got.items():
        found, kind = error(x, want[name]), "output" if name in ("y", "u") else "gradient"
        if not is_within(found, "layer", precision_of(x, dtype), kind, x.device):
            too_large[name] = found
    assert not too_large, too_large


def assert_output(got, want, dtype):
    found = error(got, want)
    assert is_within(found, "layer", dtype, "output", got.device), found


def assert_state(got, want, dtype):
    turned = (got[0].double() - want[0].double() + math.pi) % (2 * math.pi) - math.pi
    assert (turned.abs() <= 10 * BOUNDS["layer"][dtype].output).all()
    for part, expected in zip(got[1:], want[1:]):
        found = error(part, expected)
        assert found <= 2 * BOUNDS["layer"][dtype].output, found


def check_layer(layer, batch=2, seqlen=70):
    u, dy = make_input(layer, batch, seqlen), make_input(layer, batch, seqlen)
    assert_results(results_of(layer, layer, u, dy), exact_results(layer, u, dy), u.dtype)
