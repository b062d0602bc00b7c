"""The language model's scores and its checkpoint folder."""

import copy
import dataclasses
import json
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import BOUNDS, CPU, HOPPER, TESTS, assert_equal, compile_counting_graphs, error, m3, on, siso_and_mimo
from support.model import make_config, make_model, random_tokens

EMBEDDING, HEAD, SKIP = "backbone.embedding.weight", "lm_head.weight", "backbone.layers.1.mixer.D"


def write(folder, config, weights):
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(weights, folder / "pytorch_model.bin")
    return folder


@on(CPU, HOPPER)
@pytest.mark.parametrize("name", ["siso", "mimo"])
def test_official_checkpoint_scores_alike_and_saves_as_it_came(target, name, tmp_path):
    with pytest.importorskip("safetensors").safe_open(TESTS / f"golden/lm_{name}.safetensors", "pt") as file:
        config, names = json.loads(file.metadata()["config"]), file.keys()
        recording = {key: file.get_tensor(key) for key in names}
    weights = {key.removeprefix("weights."): x for key, x in recording.items() if key.startswith("weights.")}
    model = m3.Mamba3LM.from_pretrained(write(tmp_path, config, weights), target.device, path=target.path)
    found = error(model(recording["input_ids"].to(target.device)).logits.cpu(), recording["logits"])
    print(f"{name} on the {target.path} path: the logits differ by {found:.2e}")
    assert found <= BOUNDS["model"][torch.bfloat16].output

    model.save_pretrained(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/config.json").read_text()) == config
    assert_equal(torch.load(tmp_path / "saved/pytorch_model.bin"), weights)


@pytest.mark.parametrize("changes", [{}, {"rms_norm": False}, {"d_intermediate": 0}, {"residual_in_fp32": False}])
def test_blocks_add_to_a_residual_stream(changes):
    model, tokens = make_model(CPU, **changes), random_tokens(CPU, 2, 9)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)

    def normed(norm, x):
        x = x if norm.bias is None else x - x.mean(-1, keepdim=True)
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * norm.weight + (
            0 if norm.bias is None else norm.bias
        )

    stream = model.backbone.embedding.weight[tokens]
    for block in model.backbone.layers:
        stream = stream + block.mixer(normed(block.norm, stream))
        if model.config.d_intermediate:
            value, gate = block.mlp.fc1(normed(block.norm2, stream)).split(128, -1)
            stream = stream + block.mlp.fc2(value * gate * gate.sigmoid())
    wanted = normed(model.backbone.norm_f, stream) @ model.lm_head.weight.T
    assert error(model(tokens).logits, wanted) < 1e-5
    assert error(model(tokens, num_last_tokens=2).logits, wanted[:, -2:]) < 1e-5


def test_initial_scales_are_the_official_ones():
    model = m3.Mamba3LM(make_config(CPU, d_model=64, n_layer=4))
    block = model.backbone.layers[0]
    assert model.backbone.embedding.weight.std().item() == pytest.approx(0.02, rel=0.05)
    for linear, divisor in ((block.mixer.out_proj, 2), (block.mlp.fc2, 2), (block.mlp.fc1, 1)):
        assert linear.weight.abs().max().item() == pytest.approx(linear.in_features**-0.5 / divisor, rel=0.01)


@on(CPU, HOPPER)
@siso_and_mimo
def test_cache_continues_the_scores(target, rank):
    model, tokens = make_model(target, rank), random_tokens(target, 2, 80)
    cache = SimpleNamespace(seqlen_offset=0, key_value_memory_dict=model.allocate_inference_cache(2, 80))
    pieces = []
    with torch.no_grad():
        for piece in tokens.split([70, 1, 8, 1], 1):
            pieces.append(model(piece, inference_params=cache).logits)
            cache.seqlen_offset += piece.shape[1]
        assert error(torch.cat(pieces, 1), model(tokens).logits) < (2e-2 if target == HOPPER else 1e-4)


def gradients_of(model, tokens, forward=None, **keywords):
    logits = (model if forward is None else forward)(tokens, **keywords).logits
    loss = F.cross_entropy(logits.float().flatten(0, 1), tokens.flatten().roll(-1))
    return dict(zip(dict(model.named_parameters()), torch.autograd.grad(loss, list(model.parameters()))))


@on(CPU, HOPPER)
def test_checkpointing_keeps_the_gradients(target):
    model, tokens = make_model(target), random_tokens(target, 1, 70)
    bounds = torch.tensor([0, 30, 70], device=target.device)
    wanted = gradients_of(model, tokens, cu_seqlens=bounds)
    model.backbone.gradient_checkpointing = True
    with mock.patch.object(m3.Mamba3, "forward", autospec=True, side_effect=m3.Mamba3.forward) as forward:
        assert_equal(gradients_of(model, tokens, cu_seqlens=bounds), wanted)
    assert forward.call_count == 2 * model.config.n_layer


@on(CPU, HOPPER)
def test_autocast_trains_float32_weights(target):
    model, tokens = make_model(target).float(), random_tokens(target, 2, 70)
    exact = m3.Mamba3LM(model.config, device=target.device, path="torch")
    exact.load_state_dict(model.state_dict())
    with torch.autocast(target.device, torch.bfloat16):
        assert model(tokens).logits.dtype == torch.bfloat16
    found = gradients_of(model, tokens, torch.autocast(target.device, torch.bfloat16)(model))
    for name, wanted in gradients_of(exact, tokens).items():
        assert found[name].dtype == torch.float32 and error(found[name], wanted) < 8e-2, name


@on(CPU, HOPPER)
def test_compiles_to_one_graph(target):
    model, tokens = make_model(target, n_layer=1), random_tokens(target, 2, 70)
    compiled, counter = compile_counting_graphs(model)
    found = gradients_of(model, tokens, compiled)
    for name, wanted in gradients_of(model, tokens).items():
        assert error(found[name], wanted) < (4e-2 if target == HOPPER else 1e-4), name
    assert counter.frame_count == 1


@pytest.mark.kernels_ci
@on(CPU, HOPPER)
@pytest.mark.parametrize("is_tied", [True, False])
def test_round_trip(target, is_tied, tmp_path):
    model = make_model(target, 4, tie_embeddings=is_tied)
    model.save_pretrained(tmp_path)
    loaded = m3.Mamba3LM.from_pretrained(tmp_path, target.device)
    loaded.save_pretrained(tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["config.json", "pytorch_model.bin"]
    assert_equal(loaded.state_dict(), model.state_dict())
    assert loaded.config == model.config
    assert (loaded.lm_head.weight is loaded.backbone.embedding.weight) == is_tied
    assert loaded.get_parameter(SKIP)._no_weight_decay
    assert all(parameter.requires_grad for parameter in loaded.parameters())


def test_loading_options(tmp_path):
    model = make_model(CPU, tie_embeddings=True)
    weights = model.state_dict()
    del weights[HEAD]
    write(tmp_path, dataclasses.asdict(model.config), weights)
    loaded = m3.Mamba3LM.from_pretrained(str(tmp_path), dtype=torch.bfloat16, A_activation="softplus")
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight.bfloat16())
    assert loaded.get_parameter(SKIP).dtype == torch.float32
    loaded.save_pretrained(tmp_path)
    assert m3.Mamba3LM.from_pretrained(tmp_path).backbone.layers[0].mixer.A_activation == "softplus"


@pytest.mark.parametrize(
    "changes, message",
    [
        ({SKIP: None}, f"{SKIP} is missing"),
        ({SKIP: torch.ones(3)}, rf"{SKIP} has shape \(3,\), not \(4,\)"),
        ({SKIP: torch.ones(4, dtype=torch.int8)}, f"{SKIP} is torch.int8"),
        ({EMBEDDING: "text"}, f"{EMBEDDING} is str"),
        ({"extra.weight": torch.ones(1)}, "extra.weight is not a weight of this model"),
        ({HEAD: torch.ones(56, 16)}, f"{HEAD} differs from {EMBEDDING}"),
    ],
)
def test_faulty_weight_is_named(changes, message, tmp_path):
    weights = {**make_model(CPU, tie_embeddings=True).state_dict(), **changes}
    write(tmp_path, make_config(CPU), {name: x for name, x in weights.items() if x is not None})
    with pytest.raises(ValueError, match=message):
        m3.Mamba3LM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"attn_layer_idx": [1]}, "attn_cfg.num_heads"),
        ({"attn_layer_idx": [2], "attn_cfg": {"num_heads": 2}}, "attn_layer_idx .* from 0 to 1"),
        ({"attn_layer_idx": [1], "attn_cfg": {"num_heads": 2, "window": 4}}, "attn_cfg.window"),
        ({"ssm_cfg": {"layer": "Mamba4"}}, "ssm_cfg.layer .* got 'Mamba4'"),
        ({"ssm_cfg": {"layer": "Mamba2", "is_mimo": True}}, "ssm_cfg.is_mimo is not an argument of Mamba2"),
        ({"ssm_cfg": {}}, "ssm_cfg.layer"),
        ({"ssm_cfg": {"layer": "Mamba3", "d_state": 512}}, "d_state"),
        ({"ssm_cfg": {"layer": "Mamba3", "is_mimo": "false"}}, "ssm_cfg.is_mimo"),
        ({"ssm_cfg": {"layer": "Mamba3", "device": "cuda"}}, "ssm_cfg.device"),
        ({"hidden_size": 16}, "unsupported hidden_size"),
        ({"n_layer": 0}, "n_layer"),
        ({"d_model": "16"}, "d_model"),
    ],
)
def test_unsupported_configuration_is_named(changes, message, tmp_path):
    write(tmp_path, make_config(CPU, **changes), {})
    with pytest.raises(ValueError, match=message):
        m3.Mamba3LM.from_pretrained(tmp_path)


def test_setting_without_effect_is_named():
    config = make_config(CPU)
    config["ssm_cfg"]["d_conv"] = 4
    with pytest.warns(UserWarning, match="ssm_cfg.d_conv"):
        m3.Mamba3LM(config)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    write(tmp_path, make_config(CPU), {SKIP: MakesFolder(tmp_path / "made")})
    with pytest.raises(ValueError, match="not safe to load"):
        m3.Mamba3LM.from_pretrained(tmp_path)
    assert not (tmp_path / "made").exists()


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="neither a folder nor a Hub id"):
        m3.Mamba3LM.from_pretrained(tmp_path / "absent")
    for name in ("config.json", "pytorch_model.bin"):
        make_model(CPU).save_pretrained(tmp_path)
        whole = (tmp_path / name).read_bytes()
        for damaged in (whole[: len(whole) // 2], b"", b"version https://git-lfs"):
            (tmp_path / name).write_bytes(damaged)
            with pytest.raises(ValueError, match=name):
                m3.Mamba3LM.from_pretrained(tmp_path)
        (tmp_path / name).unlink()
        with pytest.raises(FileNotFoundError, match=name):
            m3.Mamba3LM.from_pretrained(tmp_path)


def test_failed_save_keeps_the_earlier_checkpoint(tmp_path):
    make_model(CPU).save_pretrained(tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    with mock.patch.object(torch, "save", side_effect=OSError("disk full")), pytest.raises(OSError, match="disk full"):
        make_model(CPU, n_layer=1).save_pretrained(tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_config_is_copied():
    config = make_config(CPU)
    del config["ssm_cfg"]["layer"]
    given = copy.deepcopy(config)
    assert m3.Mamba3LM(config).config.ssm_cfg["layer"] == "Mamba3"
    assert config == given
