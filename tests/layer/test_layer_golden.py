"""Layers recorded from the official implementation in bfloat16. MAMBA3_GOLDEN names the folder that holds them."""

import json
import os
from pathlib import Path

import pytest
import torch
from support import CPU, HOPPER, PORTABLE, error, m3, on

FOLDER = os.environ.get("MAMBA3_GOLDEN")
# About twice the distance between the recordings and a float64 model, which is the official code's own rounding.
TOLERANCES = {"y": 1.2e-2, "du": 1.2e-2, "grads": 4e-2}

pytestmark = pytest.mark.skipif(not FOLDER, reason="MAMBA3_GOLDEN is not set")
every_layer = pytest.mark.parametrize("name", ["siso", "siso_norm", "mimo", "mimo_norm"])


def load(name, device):
    with pytest.importorskip("safetensors").safe_open(Path(FOLDER) / f"layer_{name}.safetensors", "pt") as file:
        names = file.keys()
        return json.loads(file.metadata()["config"]), {key: file.get_tensor(key).to(device) for key in names}


@on(CPU, HOPPER, PORTABLE)
@every_layer
def test_output_and_gradients(target, name):
    config, recording = load(name, target.device)
    layer = m3.Mamba3(**config, device=target.device, dtype=torch.bfloat16, path=target.path)
    weights = {key.removeprefix("weights."): x for key, x in recording.items() if key.startswith("weights.")}
    assert {key: x.dtype for key, x in layer.state_dict().items()} == {key: x.dtype for key, x in weights.items()}
    layer.load_state_dict(weights, strict=True)

    u = recording["u"].requires_grad_()
    y = layer(u)
    y.backward(recording["dy"])
    got = {"y": y, "du": u.grad, **{f"grads.{key}": x.grad for key, x in layer.named_parameters()}}
    errors = {key: error(x, recording[key]) for key, x in got.items()}
    print(name, target.path, ", ".join(f"{key} {found:.1e}" for key, found in errors.items()))
    assert not {key: found for key, found in errors.items() if found > TOLERANCES[key.split(".")[0]]}
