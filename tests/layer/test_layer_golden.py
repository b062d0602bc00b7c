"""Layers recorded from the official implementation in bfloat16. See golden/README.md."""

import json

import pytest
import torch
from support import CPU, HOPPER, PORTABLE, TESTS, m3, on
from support.layer import assert_results

every_layer = pytest.mark.parametrize("name", ["siso", "siso_norm", "mimo", "mimo_norm"])


def load(name, device):
    with pytest.importorskip("safetensors").safe_open(TESTS / f"golden/layer_{name}.safetensors", "pt") as file:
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
    got = {"y": y, "u": u.grad, **{key: x.grad for key, x in layer.named_parameters()}}
    want = {key.removeprefix("grads."): x for key, x in recording.items() if key.startswith("grads.")}
    assert_results(got, {"y": recording["y"], "u": recording["du"], **want}, torch.bfloat16)
