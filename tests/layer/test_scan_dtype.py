"""`scan_dtype`: a float32 layer whose scan runs in 16 bits."""

import pickle

import pytest
import torch
from support import CPU, HOPPER, PORTABLE, error, m3, on, siso_and_mimo
from support.layer import assert_output, assert_results, exact_layer, exact_results, make_input, make_layer, results_of
from torch import bfloat16, float32


@on(CPU, HOPPER, PORTABLE)
@siso_and_mimo
def test_training_is_as_accurate_as_bfloat16_and_no_more(target, rank):
    layer = make_layer(target, rank=rank, dtype=float32, scan_dtype=bfloat16)  # hopper refuses a float32 scan
    u, dy = make_input(layer, 2, 70), make_input(layer, 2, 70)
    got, want = results_of(layer, layer, u, dy), exact_results(layer, u, dy)
    assert {x.dtype for x in got.values()} == {float32}
    assert_results(got, want, bfloat16)
    assert error(got["y"], want["y"]) > 1e-3


@on(CPU, HOPPER, PORTABLE)
@pytest.mark.parametrize("cache_dtype", [None, bfloat16])
def test_prefill_and_step_continue_a_cache_of_either_dtype(target, cache_dtype):
    layer = make_layer(target, dtype=float32, scan_dtype="bfloat16")
    u, cache = make_input(layer, 2, 23), layer.allocate_inference_cache(2, dtype=cache_dtype)
    pieces = [layer.prefill(u[:, :20], cache), *[layer.step(u[:, t : t + 1], *cache)[0] for t in range(20, 23)]]
    want = exact_layer(layer, u)[0].split([20, 1, 1, 1], 1)
    for got, expected in zip(pieces, want):
        assert got.dtype == float32 and error(got, expected) > 1e-4
    assert_output(torch.cat(pieces, 1), torch.cat(want, 1), bfloat16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_only_float32_is_cast(dtype):
    layer = make_layer(CPU, dtype=dtype, scan_dtype=bfloat16)
    u = make_input(layer, 1, 9)
    y = layer(u)
    layer.scan_dtype = None
    assert torch.equal(y, layer(u))


def test_a_pickle_keeps_it_and_one_without_it_has_the_default():
    assert pickle.loads(pickle.dumps(make_layer(CPU, scan_dtype=bfloat16))).scan_dtype == bfloat16
    assert "scan_dtype" not in vars(make_layer(CPU)) and make_layer(CPU).scan_dtype is None


def test_a_model_saves_it_by_name(tmp_path):
    ssm_cfg = {"d_state": 16, "headdim": 8, "scan_dtype": bfloat16}
    m3.Mamba3LM({"d_model": 16, "n_layer": 1, "vocab_size": 16, "ssm_cfg": ssm_cfg}).save_pretrained(tmp_path)
    assert m3.Mamba3LM.from_pretrained(tmp_path).backbone.layers[0].mixer.scan_dtype == bfloat16


@pytest.mark.parametrize("given", [torch.float64, torch.int8, "bf16"])
def test_other_dtypes_are_refused(given):
    with pytest.raises(ValueError, match="scan_dtype: expected None or one of bfloat16"):
        make_layer(CPU, scan_dtype=given)
