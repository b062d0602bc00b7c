"""Checkpoints as people have them load as the clean folder does."""

import argparse
import hashlib
import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
import torch
from support import CPU, assert_equal, m3
from support.model import make_model, random_tokens

BIN, SAFETENSORS = "pytorch_model.bin", "model.safetensors"
EMBEDDING, HEAD = "backbone.embedding.weight", "lm_head.weight"
COMMIT = "1" * 40
both_formats = pytest.mark.parametrize("name", [BIN, SAFETENSORS])


@pytest.fixture
def model():
    return make_model(CPU, tie_embeddings=True)


@pytest.fixture
def folder(model, tmp_path):
    """Has the configuration, and no weights yet."""
    model.save_pretrained(tmp_path / "checkpoint")
    (tmp_path / "checkpoint" / BIN).unlink()
    return tmp_path / "checkpoint"


def write(file, weights):
    if file.suffix == ".safetensors":
        pytest.importorskip("safetensors.torch").save_file({name: x.clone() for name, x in weights.items()}, file)
    else:
        torch.save(weights, file)


def write_shards(file, weights):
    shards = [f"{file.stem}-0000{number}-of-00003{file.suffix}" for number in (1, 2, 3)]
    places = {name: shards[index % 3] for index, name in enumerate(weights)}
    for shard in shards:
        write(file.with_name(shard), {name: x for name, x in weights.items() if places[name] == shard})
    file.with_name(f"{file.name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return shards


def assert_loads(source, model, **options):
    loaded = m3.Mamba3LM.from_pretrained(source, **options)
    assert_equal(loaded.state_dict(), model.state_dict())
    assert loaded.config == model.config and loaded.lm_head.weight is loaded.backbone.embedding.weight


@both_formats
@pytest.mark.parametrize("writer", [write, write_shards])
@pytest.mark.parametrize("left_out", [None, HEAD, EMBEDDING])
def test_formats(model, folder, name, writer, left_out):
    writer(folder / name, {key: x for key, x in model.state_dict().items() if key != left_out})
    assert_loads(folder, model)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module.", "model."])
@pytest.mark.parametrize("nest", [None, "state_dict", "model"])
def test_prefixes_and_trainers_files(model, folder, prefix, nest):
    weights = {prefix + name: x for name, x in model.state_dict().items()}
    write(folder / BIN, weights if nest is None else {"epoch": 3, "optimizer_states": [{"lr": 0.1}], nest: weights})
    assert_loads(folder, model)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_configuration_from_the_hub_or_from_windows(model, folder, encoding):
    metadata = {
        "model_type": "mamba3",
        "architectures": ["MambaLMHeadModel"],
        "_name_or_path": "zoë/model",
        "transformers_version": "5.0.0",
        "torch_dtype": "bfloat16",
        "auto_map": {},
        "eos_token_id": 2,
        "use_cache": True,
        "tie_word_embeddings": True,
    }
    config = {**json.loads((folder / "config.json").read_text()), **metadata}
    (folder / "config.json").write_text(json.dumps(config, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    write(folder / BIN, model.state_dict())
    assert_loads(folder, model)


def test_a_path_from_the_home_folder(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("~/saved")
    assert (tmp_path / "home/saved" / BIN).is_file()
    assert_loads("~/saved", model)


def test_saving_replaces_weights_of_another_format(model, folder):
    write(folder / SAFETENSORS, make_model(CPU, tie_embeddings=True).state_dict())
    model.save_pretrained(folder)
    assert_loads(folder, model)


def test_compiled_and_checkpointed_blocks_save(model, tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    wanted, layers = make_model(CPU, tie_embeddings=True), model.backbone.layers
    model.load_state_dict(wanted.state_dict())
    layers[0], layers[1] = torch.compile(layers[0]), torch.compile(checkpoint_wrapper(layers[1]))
    compiled = torch.compile(model)
    for state_dict in (None, compiled.state_dict()):
        compiled.save_pretrained(tmp_path, state_dict)
        assert_loads(tmp_path, wanted)
        assert_equal(torch.load(tmp_path / BIN), wanted.state_dict())


@both_formats
def test_a_git_lfs_pointer_is_named(model, folder, name):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"
    for file in (write_shards(folder / name, model.state_dict())[1], name):
        (folder / file).write_text(pointer)
        with pytest.raises(ValueError, match=f"{file} is a Git LFS pointer"):
            m3.Mamba3LM.from_pretrained(folder)


def test_faults_of_shards_are_named(model, folder):
    shards = write_shards(folder / SAFETENSORS, model.state_dict())

    def assert_named(error, message):
        with pytest.raises(error, match=message):
            m3.Mamba3LM.from_pretrained(folder)

    shutil.copy(folder / shards[0], folder / shards[2])
    assert_named(ValueError, f"in {shards[2]}, which does not have it")
    (folder / shards[1]).write_bytes((folder / shards[1]).read_bytes()[:-9])
    assert_named(ValueError, f"{shards[1]} is damaged")
    (folder / shards[0]).unlink()
    assert_named(FileNotFoundError, f"has no {shards[0]}")
    (folder / f"{SAFETENSORS}.index.json").write_text(json.dumps({"weight_map": {HEAD: "../other.safetensors"}}))
    assert_named(ValueError, "expected a weight_map")


def test_other_faults_are_named(model, folder):
    write(folder / BIN, {"state_dict": model.state_dict(), "hyper_parameters": argparse.Namespace(rate=0.1)})
    with pytest.raises(ValueError, match=r"a trainer's checkpoint .* save its state_dict alone"):
        m3.Mamba3LM.from_pretrained(folder)
    write(folder / BIN, {**model.state_dict(), f"_orig_mod.{HEAD}": torch.ones(1)})
    with pytest.raises(ValueError, match=f"has {HEAD} twice"):
        m3.Mamba3LM.from_pretrained(folder)
    with pytest.raises(FileNotFoundError, match="is a file; give the folder"):
        m3.Mamba3LM.from_pretrained(folder / BIN)
    with pytest.raises(ValueError, match="revision"):
        m3.Mamba3LM.from_pretrained(folder, revision="main")


def test_an_absent_library_is_named(model, folder):
    write(folder / SAFETENSORS, model.state_dict())
    for package, source in (("safetensors", folder), ("huggingface_hub", "org/model")):
        with mock.patch.dict(sys.modules, {package: None}), pytest.raises(ImportError, match=f"pip install {package}"):
            m3.Mamba3LM.from_pretrained(source)


class Hub(BaseHTTPRequestHandler):
    """Serves the server's `folder` as the repository org/model."""

    def do_HEAD(self):
        repository, _, rest = self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        self.server.requests.append((revision, name))
        file, is_known = self.server.folder / name, repository == "/org/model"
        body = file.read_bytes() if is_known and file.is_file() else b""
        self.send_response(200 if body else 404)
        if not body:
            self.send_header("X-Error-Code", "EntryNotFound" if is_known else "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """On the loopback interface, with an empty cache and no token."""
    library = pytest.importorskip("huggingface_hub")
    download = library.hf_hub_download
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests = folder, []
        server.options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path / "cache"}
        monkeypatch.setattr(
            library, "hf_hub_download", lambda *a, **k: download(*a, **k, **server.options, token=False)
        )
        monkeypatch.setattr(library.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name, writer", [(BIN, write), (SAFETENSORS, write_shards)])
def test_a_hub_id_loads_from_one_commit_and_then_from_the_cache(model, folder, hub, name, writer):
    writer(folder / name, model.state_dict())
    assert_loads("org/model", model, revision="release")
    assert {revision for revision, file in hub.requests if file.startswith(("model", "pytorch"))} == {COMMIT}
    assert ("release", "config.json") in hub.requests

    hub.requests.clear()
    hub.options["local_files_only"] = True
    assert_loads("org/model", model, revision="release")
    assert not hub.requests


def test_what_the_hub_lacks_is_named(hub):
    with pytest.raises(FileNotFoundError, match=r"org/absent is not a folder, and the Hub has no config\.json"):
        m3.Mamba3LM.from_pretrained("org/absent")
    with pytest.raises(FileNotFoundError, match=f"org/model has no {BIN} or {SAFETENSORS}"):
        m3.Mamba3LM.from_pretrained("org/model")


def test_an_exported_model_saves_and_loads(tmp_path):
    model, tokens = make_model(CPU, n_layer=1), random_tokens(CPU, 1, 6)
    torch.export.save(torch.export.export(model, (tokens,)), tmp_path / "model.pt2")
    tokens = random_tokens(CPU, 1, 6)
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(tokens).logits, model(tokens).logits)
