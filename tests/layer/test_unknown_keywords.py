"""The official layer takes any keyword. Ours does too, and says which it ignores."""

import pytest
import torch
from support import CPU, compile_counting_graphs, m3
from support.model import make_config, make_model


def test_the_constructor_names_them():
    with pytest.warns(UserWarning, match="Mamba3 does not know, and ignores, d_conv, bias") as caught:
        m3.Mamba3(32, d_conv=4, bias=True)
    assert caught[0].filename == __file__


def test_allocating_a_cache_names_them():
    for module in (m3.Mamba3(32), make_model(CPU)):
        with pytest.warns(UserWarning, match="allocate_inference_cache .* state_dtype"):
            module.allocate_inference_cache(2, 10, state_dtype=torch.bfloat16)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_step_names_them(is_compiled):
    layer = m3.Mamba3(16, d_state=16, headdim=8)
    step = compile_counting_graphs(layer.step)[0] if is_compiled else layer.step
    with pytest.warns(UserWarning, match="state_batch_indices; `slots` picks"):
        step(torch.randn(2, 16), *layer.allocate_inference_cache(2), state_batch_indices=torch.tensor([1, -1]))


def test_a_model_names_a_setting_once():
    config = make_config(CPU)
    config["ssm_cfg"]["kwargs"] = 4
    with pytest.warns(UserWarning, match="ssm_cfg.kwargs") as caught:
        m3.Mamba3LM(config)
    assert len(caught) == 1
