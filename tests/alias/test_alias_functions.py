"""The references and the smaller functions of the official packages."""

import json
import pickle

import pytest
import torch
from support import error, m3
from support.family import BF16, F32, bounds_of, conv_call, normal, on_both, ssd_call, without
from support.selective import make_scan


def assert_same(got, want, bound):
    for x, expected in zip(got, want):
        assert x.dtype == expected.dtype and error(x, expected) < bound


@pytest.mark.parametrize(("dtype", "bound"), [(F32, 1e-5), (BF16, 5e-3)])
def test_references_return_what_their_ops_return(mamba_ssm, causal_conv1d, dtype, bound):
    scan = {**without(make_scan("cpu", dtype, length=9), "path"), "return_last_state": True}
    assert_same(mamba_ssm.ops.selective_scan_interface.selective_scan_ref(**scan), m3.selective_scan_fn(**scan), bound)

    u, delta, A, B, C, D, z, delta_bias = [x[..., 0] if x.dim() == 3 else x for x in list(scan.values())[:8]]
    module, states = mamba_ssm.ops.triton.selective_state_update, torch.randn(2, 40, 6).repeat(2, 1, 1, 1)
    got = module.selective_state_update_ref(states[0], u, delta, A, B, C, D, z, delta_bias, True)
    want = module.selective_state_update(states[1], u, delta, A, B, C, D, z, delta_bias, True)
    assert_same((got, states[0]), (want, states[1]), bound)

    module, ssd = mamba_ssm.ops.triton.ssd_combined, ssd_call("cpu", dtype, seqlen=9)
    want = m3.mamba_chunk_scan_combined(**ssd)
    assert_same((module.ssd_chunk_scan_combined_ref(**ssd), module.mamba_chunk_scan(**ssd)), (want, want), bound)

    conv = conv_call("cpu", dtype, seqlen=2, initial_states=normal("cpu", dtype, 2, 12, 3), return_final_states=True)
    want = [x.to(dtype) for x in m3.causal_conv1d_reference(**conv)]
    assert_same(causal_conv1d.causal_conv1d_interface.causal_conv1d_ref(**conv), want, bound)


def test_the_inner_function_keeps_less_than_its_reference_by_default(mamba_ssm):
    shapes = (2, 12, 7), (6, 1, 3), (6,), (10, 6), (6, 2), (5, 6), (5,), (6, 4), None, None, (6,), (6,), (4,), (4,)
    tensors = [shape and (-torch.rand(shape)).requires_grad_() for shape in shapes]
    module = mamba_ssm.ops.selective_scan_interface

    def run(function, *rest):
        kept = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.setdefault(id(x), x), lambda x: x):
            y = function(*tensors, *rest)
        return y, sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in kept.values()}.values())

    (y, least), (want, most) = run(module.mamba_inner_fn), run(module.mamba_inner_ref)
    assert torch.equal(y, want) and least < most == run(module.mamba_inner_fn, True, 0)[1]


@pytest.mark.parametrize("cache_seqlens", [None, torch.tensor([3, 11], dtype=torch.int32)], ids=["shifted", "ring"])
@pytest.mark.parametrize("shape", [(2, 12), (2, 12, 2)])
def test_the_convolutions_update_reference(causal_conv1d, cache_seqlens, shape):
    module, states = causal_conv1d.causal_conv1d_interface, torch.randn(2, 12, 5).repeat(2, 1, 1, 1)
    x, rest = torch.randn(shape), (torch.randn(12, 4), torch.randn(12), "silu", cache_seqlens)
    got, want = module.causal_conv1d_update_ref(x, states[0], *rest), module.causal_conv1d_update(x, states[1], *rest)
    assert error(got, want) < 1e-5 and torch.equal(states[0], states[1])


@on_both
def test_varlen_states_are_the_last_tokens_of_each_sequence(causal_conv1d, device):
    module, x = causal_conv1d.causal_conv1d_varlen, torch.arange(1.0, 7, device=device)[:, None].expand(6, 2)
    for function in (module.causal_conv1d_varlen_states, module.causal_conv1d_varlen_states_ref):
        states = function(x, bounds_of([4, 0, 2], device), 3)
        assert states.shape == (3, 2, 3) and states[:, 1].tolist() == [[2, 3, 4], [0, 0, 0], [0, 5, 6]]


def test_the_deterministic_mode_is_remembered(mamba_ssm, monkeypatch):
    module = mamba_ssm.utils.determinism
    monkeypatch.setenv("MAMBA_DETERMINISTIC", "1")
    module.set_deterministic_mode(False)
    assert not module.use_deterministic_mode()
    module.set_deterministic_mode(None)
    assert module.use_deterministic_mode()


def test_loading_a_folder(mamba_ssm, tmp_path):
    config, weight = {"d_model": 4, "ssm_cfg": {}, "anything": 1}, torch.randn(3, 4)
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.save({"first": weight, "tied": weight, "count": torch.tensor(7)}, tmp_path / "pytorch_model.bin")
    assert mamba_ssm.utils.hf.load_config_hf(str(tmp_path)) == config
    stored, narrow = [mamba_ssm.utils.hf.load_state_dict_hf(tmp_path, "cpu", dtype) for dtype in (None, BF16)]
    (tmp_path / "pytorch_model.bin").write_bytes(bytes(4096))  # as when training saves over its start
    assert torch.equal(stored["first"], weight) and stored["tied"] is stored["first"]
    assert torch.equal(narrow["first"], weight.to(BF16)) and narrow["count"].dtype == torch.int64
    with pytest.raises(FileNotFoundError, match="neither a folder nor a Hub id"):
        mamba_ssm.utils.hf.load_config_hf(tmp_path / "absent")


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_model_runs_with_only_the_attributes_that_the_official_one_pickles(is_fused):
    model = m3.MambaLMHeadModel(m3.MambaConfig(16, 0, 2, 16, rms_norm=is_fused, fused_add_norm=is_fused))
    ids = torch.randint(16, (2, 5))
    want = model(ids).logits
    for module in model.modules():
        for ours_alone in ("_norms_add", "norm2", "gradient_checkpointing", "_initializer_cfg", "reset_parameters"):
            vars(module).pop(ours_alone, None)
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, want)
