"""Publishing to a mock Hub on loopback, and loading what was published."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import jinja2
import pytest
from huggingface_hub import HfApi, constants
from miniature import BARE_FILES, REPOSITORY, build_bare_release, edit, python, run, write
from mock_hub import TOKEN, MockHub, Refusal

pytest.importorskip("abi3info")
pytest.importorskip("elftools")

from tools import publish
from tools.builder.project import BuildError, Project

REPO = "owner/kernel"
LOAD = f"import kernels; m = kernels.get_kernel('{REPO}', version=1, trust_remote_code=True, backend='cpu'); "


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with MockHub(REPO) as hub:
        yield hub


@pytest.fixture
def project(tmp_path):
    root = write(tmp_path / "project", BARE_FILES)
    subprocess.run(["git", "init", "-q", root], check=True)
    commit(root)
    build_bare_release(root)
    return root


def commit(root):
    git = ["git", "-C", root, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, "add", "-A"], check=True)
    subprocess.run([*git, "commit", "-q", "--no-gpg-sign", "-m", "A change"], check=True)


def upload(hub, branch, files):
    publish.upload(HfApi(endpoint=hub.url, token=TOKEN), REPO, branch, files, "A release")


def released(hub, branch):
    return {path: data for path, data in hub.files(branch).items() if path != ".gitattributes"}


def test_the_package_runs_from_an_empty_cache(hub, tmp_path):
    upload(hub, "v1", publish.collect(Project.open(REPOSITORY), REPO))
    card = hub.files("main")["README.md"].decode()
    assert f'get_kernel("{REPO}", version=1' in card and "`forward`, " in card and "{%" not in card
    assert hub.files("v1")["benchmarks/benchmark.py"] == (REPOSITORY / "benchmarks/benchmark.py").read_bytes()

    script = LOAD + "import first_use; first_use.check(m)"
    output = python("-c", script, cwd=tmp_path, PYTHONPATH=Path(__file__).parent, **hub.environment(tmp_path))
    assert f"It runs from {tmp_path}/hub/" in output


@pytest.mark.parametrize("layers", [None, ["One", "Two"]])
def test_the_card_keeps_its_paragraphs_under_kernel_builders_renderer(layers):
    """It sets trim_blocks, and finds no layers in a package that imports its classes."""
    template = jinja2.Template((REPOSITORY / "CARD.md").read_text(), trim_blocks=True)
    card = template.render(repo_id=REPO, version=1, functions=["forward", "step"], layers=layers, has_benchmark=True)
    listed = "For `kernelize`: `One`, `Two`.\n\n" if layers else ""
    assert f"## Contents\n\n`forward`, `step`.\n\n{listed}## Benchmark\n" in card


def test_a_killed_upload_leaves_the_last_release_loadable(hub, project, tmp_path):
    environment = hub.environment(tmp_path / "publisher")
    assert TOKEN not in run("publish", project, "--repo", REPO, **environment)
    assert hub.files("v1")["README.md"] == hub.files("main")["README.md"] == f"{REPO} has ANSWER".encode()
    assert [path for path in hub.files("v1") if path.startswith("benchmarks/")] == ["benchmarks/benchmark.py"]

    edit(project / "torch-ext/tiny/__init__.py", "41", "42")
    commit(project)
    build_bare_release(project)
    command = [sys.executable, "-m", "tools.publish", "--project", project, "--repo", REPO]
    hub.before_request = lambda method, path: method == "PUT" and publisher.kill()
    publisher = subprocess.Popen(command, cwd=REPOSITORY, env={**os.environ, **environment})
    assert publisher.wait() < 0
    assert "is 41" in python("-c", LOAD + "print('is', m.ANSWER)", **hub.environment(tmp_path / "user"))

    hub.before_request = lambda method, path: None
    upload(hub, "v1", publish.collect(Project.open(project), REPO))
    assert "is 42" in python("-c", LOAD + "print('is', m.ANSWER)", **hub.environment(tmp_path / "user"))


def test_a_failure_at_any_request_leaves_one_whole_release(hub):
    old = {"README.md": b"old", "build/cpu/old.so": b"1", "build/cpu/__init__.py": b"2", "benchmarks/gone.py": b"3"}
    new = {"README.md": b"new", "build/cpu/new.so": b"4", "build/cpu/__init__.py": b"5", "build/cuda/new.so": b"6"}
    upload(hub, "v1", old)
    branches, blobs, outcomes = dict(hub.branches), dict(hub.blobs), []

    def refuse(method, path):
        if len(hub.requests) > allowed:
            raise Refusal(400, "interrupted")

    hub.before_request = refuse
    for allowed in itertools.count():
        hub.branches, hub.blobs, hub.requests = dict(branches), dict(blobs), []
        try:
            upload(hub, "v1", new)
        except Exception:
            assert len(hub.requests) > allowed
            outcomes.append([old, new].index(released(hub, "v1")))
        else:
            break
    assert set(outcomes) == {0, 1} and released(hub, "v1") == new


def test_other_variants_and_versions_survive(hub, capsys):
    first = {"README.md": b"1", "build/x86/a.so": b"a", "build/arm/a.so": b"b"}
    second = {"README.md": b"2", "build/x86/c.so": b"c"}
    fix = {"README.md": b"1.1", "build/x86/d.so": b"d"}
    upload(hub, "v1", first)
    upload(hub, "v2", second)
    upload(hub, "v1", fix)
    upload(hub, "v1", fix)
    assert "arm stays as it is" in capsys.readouterr().err
    assert released(hub, "v1") == {**fix, "build/arm/a.so": b"b"}
    assert released(hub, "v2") == second
    assert released(hub, "main") == {"README.md": b"2"}


def test_a_dry_run_lists_the_files_and_sends_nothing(hub, project, tmp_path):
    output = run("publish", project, "--repo", REPO, "--dry-run", **hub.environment(tmp_path))
    assert ".abi3.so\n" in output and f"to {REPO}@v1" in output
    assert not hub.requests


def test_a_refused_token_is_not_printed(hub, project, tmp_path):
    environment = {**hub.environment(tmp_path), "HF_TOKEN": "hf_aMistypedSecret"}
    output = run("publish", project, "--repo", REPO, succeeds=False, **environment)
    assert "unknown credentials: Bearer <token>" in output and "aMistypedSecret" not in output


def test_what_is_not_a_release_is_refused(project):
    def refusal(repo_id=REPO):
        with pytest.raises(BuildError) as caught:
            publish.publish(Project.open(project), repo_id, dry_run=True)
        return str(caught.value)

    assert "give REPO=owner/tiny" in refusal("org/tiny") and "give REPO=owner/tiny" in refusal("tiny")

    edit(project / "torch-ext/binding.cpp", "REGISTER", "// a change\nREGISTER")
    assert "dirty:\n M torch-ext/binding.cpp" in refusal()
    commit(project)
    assert "was built from other sources" in refusal()
    run("builder", project, CXX="gcc")
    assert "not by `make release`" in refusal()

    edit(
        project / "torch-ext/binding.cpp", "// a change", 'extern "C" int PyCode_New();\nint at_import = PyCode_New();'
    )
    commit(project)
    build_bare_release(project)
    assert "uses PyCode_New, which is outside abi3" in refusal()


def test_a_missing_variant_is_refused(project):
    edit(project / "build.toml", '["cpu"]', '["cpu", "cuda"]')
    edit(project / "build.toml", 'cpu = "2.10"', 'cpu = "2.10", cuda = "2.10"')
    commit(project)
    build_bare_release(project)
    with pytest.raises(BuildError, match=r"cu126\S+ has not been built\n.*cu130\S+ has not been built"):
        publish.publish(Project.open(project), REPO, dry_run=True)
