"""What the constructor of state-spaces/mamba at e9594ce makes on the CPU after `torch.manual_seed(0)`."""

import pytest
import torch
from support import m3

# Each parameter's shape and last element, in the order of the state dict.
SISO = {
    "dt_bias": ((4,), -3.253623),
    "B_bias": ((4, 1, 32), 1.0),
    "C_bias": ((4, 1, 32), 1.0),
    "D": ((4,), 1.0),
    "in_proj.weight": ((340, 64), -0.026182),
    "B_norm.weight": ((32,), 1.0),
    "C_norm.weight": ((32,), 1.0),
    "out_proj.weight": ((64, 128), 0.071934),
}
MIMO_WITH_NORM = {
    "dt_bias": ((4,), -4.427448),
    "B_bias": ((4, 4, 32), 1.0),
    "C_bias": ((4, 4, 32), 1.0),
    "mimo_x": ((4, 4, 32), 0.25),
    "mimo_z": ((4, 4, 32), 1.0),
    "mimo_o": ((4, 4, 32), 0.25),
    "D": ((4,), 1.0),
    "in_proj.weight": ((532, 64), -0.055832),
    "B_norm.weight": ((32,), 1.0),
    "C_norm.weight": ((32,), 1.0),
    "norm.weight": ((128,), 1.0),
    "out_proj.weight": ((64, 128), 0.057526),
}


@pytest.mark.parametrize(("is_mimo", "official"), [(False, SISO), (True, MIMO_WITH_NORM)], ids=["siso", "mimo"])
def test_a_seed_gives_the_official_state_dict(is_mimo, official):
    torch.manual_seed(0)
    weights = m3.Mamba3(64, d_state=32, headdim=32, is_mimo=is_mimo, is_outproj_norm=is_mimo).state_dict()
    assert list(weights) == list(official)
    for name, (shape, last) in official.items():
        assert weights[name].shape == shape, name
        assert weights[name].flatten()[-1].item() == pytest.approx(last, abs=2e-6), name
