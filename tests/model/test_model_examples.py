"""The examples, run small. The Hub is a server of the test's own on the loopback interface."""

import hashlib
import importlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from support import CPU, m3
from support.model import VOCAB, make_model

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        importlib.import_module(name).main()
        return capsys.readouterr().out

    return run


def test_parity_reports_both_ways(run_example):
    report = run_example("parity", "--steps", 2, "--batch", 2, "--learning-rates", 1e-3)
    assert re.search(r"rotation +none\n1.0e-03 +-?\d+\.\d +-?\d+\.\d\nthe best", report)


def test_byte_model_learns_and_is_saved(run_example, tmp_path):
    pytest.importorskip("matplotlib")
    text, output, plot = tmp_path / "text", tmp_path / "model", tmp_path / "loss.png"
    text.write_text("abcd" * 50)
    arguments = text, output, "--steps", 30, "--batch", 2, "--length", 16, "--d-model", 32, "--layers", 1
    report = run_example("train_bytes", *arguments, "--plot", plot)
    assert float(re.search(r"([\d.]+) bits per byte", report)[1]) < 6  # from 8
    assert float(re.search(r"more than ([\d.]+)\.\n", report)[1]) < 0.1
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert m3.Mamba3LM.from_pretrained(output).config.vocab_size == 256
    with pytest.raises(SystemExit):
        run_example("train_bytes", *arguments)  # which would overwrite the checkpoint


class Hub(BaseHTTPRequestHandler):
    """Serves the server's `folder` as the repository org/model."""

    def do_HEAD(self):
        path, commit = urlsplit(self.path).path, "1" * 40
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        if path.startswith("/api/models/org/model/tree/"):
            tree = [{"type": "file", "path": name, "size": len(data), "oid": commit} for name, data in files.items()]
            body = json.dumps(tree).encode()
        elif path.startswith("/api/models/org/model"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "org/model", "sha": commit, "siblings": siblings}).encode()
        else:
            body = files.get(path.rpartition("/")[2]) if path.startswith("/org/model/resolve/") else None
        self.send_response(404 if body is None else 200)
        body = body or b""
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


def test_hub_checkpoint_is_fetched_and_generates(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCAB)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    model, folder = make_model(CPU), tmp_path / "repository"
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = folder
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment.update(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HOME=str(tmp_path / "cache"))
        environment.update(HF_HUB_DISABLE_TELEMETRY="1", no_proxy="127.0.0.1")
        arguments = ["org/model", "w3 w4 w5", "w9", "--tokenizer", "org/model", "--max-new-tokens", "4"]
        result = subprocess.run(
            [sys.executable, EXAMPLES / "generate.py", *arguments], env=environment, capture_output=True, text=True
        )
        server.shutdown()
    assert result.returncode == 0, result.stderr
    wanted = [tokenizer.decode(row.tolist()) for row in model.generate([[3, 4, 5], [9]], max_new_tokens=4)]
    assert result.stdout.strip().split("\n\n") == wanted
