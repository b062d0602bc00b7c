"""Layers recorded from the official implementation in bfloat16. MAMBA3_GOLDEN names the folder that holds them."""

import json
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from support import CPU, HOPPER, error, on

FOLDER = os.environ.get("MAMBA3_GOLDEN")
# Twice the distance between the recordings and a float64 model, which is the official code's own rounding.
TOLERANCE = 1.2e-2

pytestmark = pytest.mark.skipif(not FOLDER, reason="MAMBA3_GOLDEN is not set")
every_layer = pytest.mark.parametrize("name", ["siso", "siso_norm", "mimo", "mimo_norm"])


def load(name, device):
    with safe_open(Path(FOLDER) / f"layer_{name}.safetensors", "pt") as file:
        names = file.keys()
        return json.loads(file.metadata()["config"]), {key: file.get_tensor(key).to(device) for key in names}


def layer(target, config, recording, u):
    weights = {key.removeprefix("weights."): x for key, x in recording.items() if key.startswith("weights.")}
    nheads, rank, d_state = weights["B_bias"].shape
    ngroups, inner = config.get("ngroups", 1), weights["out_proj.weight"].shape[1]
    num_angles = int(d_state * config.get("rope_fraction", 0.5)) // 2
    widths = [inner] * 2 + [rank * ngroups * d_state] * 2 + [nheads] * 3 + [num_angles]
    z, v, k, q, dt, decay, trap, angles = F.linear(u, weights["in_proj.weight"]).split(widths, -1)

    def normalised(x, weight):
        shape = (rank, ngroups, d_state) if config.get("is_mimo") else (ngroups, d_state)
        return F.rms_norm(x.unflatten(-1, shape).float(), (d_state,), weight.float(), 1e-5).to(x.dtype)

    dt, decay = F.softplus(dt + weights["dt_bias"]), decay.float()
    rate = (decay.relu() + 1 / (1 + (-decay).relu())).clamp_min(config.get("A_floor", 1e-4))
    y = target.forward(
        q=normalised(q, weights["C_norm.weight"]),
        k=normalised(k, weights["B_norm.weight"]),
        v=v.unflatten(-1, (nheads, -1)),
        adt=(-rate * dt).mT,
        dt=dt.mT,
        trap=trap.mT,
        q_bias=weights["C_bias"],
        k_bias=weights["B_bias"],
        angles=angles,
        mimo_v=weights.get("mimo_x"),
        mimo_z=weights.get("mimo_z"),
        mimo_o=weights.get("mimo_o"),
        z=z.unflatten(-1, (nheads, -1)),
        D=weights["D"],
        norm_weight=weights.get("norm.weight"),
    )
    return F.linear(y.flatten(2), weights["out_proj.weight"])


@on(CPU, HOPPER)
@every_layer
def test_forward(target, name):
    config, recording = load(name, target.device)
    found = error(layer(target, config, recording, recording["u"]), recording["y"])
    print(f"{name} on the {target.path} path: y differs by {found:.2e}")
    assert found <= TOLERANCE


@on(CPU, HOPPER)
@every_layer
def test_backward(target, name):
    config, recording = load(name, target.device)
    u = recording["u"].requires_grad_()
    (du,) = torch.autograd.grad(layer(target, config, recording, u), u, recording["dy"])
    found = error(du, recording["du"])
    print(f"{name} on the {target.path} path: du differs by {found:.2e}")
    assert found <= TOLERANCE
