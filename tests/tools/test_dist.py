"""Installing with pip, and what wheels and the source distribution hold."""

import json
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch
from miniature import BARE_FILES, REPOSITORY, edit, python, write
from support import m3

pytest.importorskip("hatchling")

from tools import dist
from tools.builder.project import Project, read_toml

OFFLINE = ["--no-build-isolation", "--no-deps", "--no-index", "--no-compile"]
USE_THE_INTEGRATION = """
import mamba3_transformers as hf, torch, transformers
hf.Mamba3ForCausalLM(hf.Mamba3Config(d_model=32, n_layer=1, vocab_size=16)).save_pretrained("saved")
tokens = transformers.AutoModelForCausalLM.from_pretrained("saved").generate(torch.tensor([[1, 2]]), max_new_tokens=3)
print(hf.__file__, hf.package.m3.__file__, tuple(tokens.shape))
"""


def test_pip_without_nvcc_installs_the_cpu_variant_and_says_so(tmp_path):
    output = python("-m", "pip", "install", "-v", *OFFLINE, "--target", tmp_path, ".", CUDA_HOME=tmp_path)
    assert "only the CPU variant is built" in output
    if not (REPOSITORY / "PKG-INFO").exists():
        assert output.partition("Successfully installed")[2].split()[0].endswith("+cpu")

    script = "import first_use, mamba3; first_use.check(mamba3)"
    assert f"It runs from {tmp_path}/mamba3/" in python("-c", script, cwd=tmp_path, PYTHONPATH=Path(__file__).parent)

    pytest.importorskip("transformers")
    output = python("-c", USE_THE_INTEGRATION, cwd=tmp_path, LOCAL_KERNELS="", HF_HUB_OFFLINE="1")
    assert f"{tmp_path}/mamba3_transformers/__init__.py {tmp_path}/mamba3/__init__.py (1, 5)" in output


def test_an_editable_install_follows_the_checkout(tmp_path):
    settings = (REPOSITORY / "pyproject.toml").read_text().partition("[project]")[0]
    checkout = write(tmp_path / "with space", BARE_FILES)
    write(checkout, {"pyproject.toml": settings + '[project]\nname = "tiny"\nversion = "1.0"\n'})
    write(checkout, {"integrations/tiny_plugin/__init__.py": ""})
    shutil.copytree(REPOSITORY / "tools", checkout / "tools")
    python("-m", "pip", "install", *OFFLINE, "--target", tmp_path / "site", "--editable", checkout)

    package = checkout / "torch-ext/tiny"
    edit(package / "__init__.py", "ANSWER = 41", "from .added import ANSWER")
    write(package, {"added.py": "from ._ops import ops\n\nANSWER = 42\n"})
    output = python("-c", "import tiny; print(tiny.ANSWER, tiny.__file__)", cwd=tmp_path / "site")
    assert f"42 {package / '__init__.py'}" in output
    script = "import site; site.addsitedir('.'); import tiny_plugin; print(tiny_plugin.__file__)"
    assert f"{checkout}/integrations/tiny_plugin/" in python("-c", script, cwd=tmp_path / "site")
    assert not [*package.glob("_ops.py"), *package.glob("*.so")]


def test_the_source_distribution_holds_what_a_build_reads(tmp_path, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    with tarfile.open(tmp_path / dist.build_sdist(str(tmp_path))) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    project = Project.open(REPOSITORY)
    modules = [*project.python_files(), *project.root.glob("tools/**/*.py"), *project.root.glob("integrations/**/*.py")]
    needed = {"build.toml", "pyproject.toml", "README.md", "LICENSE", *project.listed_sources()}
    assert needed | {file.relative_to(project.root).as_posix() for file in modules} <= held
    assert not [name for name in held if name.endswith((".so", ".o", ".pyc"))]


def test_the_package_the_wheel_and_the_hub_agree_on_the_version():
    version = read_toml(REPOSITORY / "pyproject.toml")["project"]["version"]
    assert m3.__version__ == version
    assert int(version.split(".")[0]) == Project.open(REPOSITORY).version


@pytest.mark.parametrize(
    ("variants", "torch_cuda", "chosen"),
    [
        ("cpu cu126 cu130 cu132", None, "cpu"),
        ("cpu cu126 cu130 cu132", "12.8", "cu126"),
        ("cpu cu126 cu130 cu132", "13.2", "cu130"),
        ("cpu cu130", "12.8", "cpu"),
        ("cu130", "12.8", None),
    ],
)
def test_a_wheel_imports_the_extension_that_fits_torch(tmp_path, monkeypatch, variants, torch_cuda, chosen):
    write(tmp_path, {**BARE_FILES, "pyproject.toml": '[project]\nname = "tiny"\nversion = "1.0"\n'})
    for name in variants.split():  # with a Python module in place of each extension
        files = {
            "__init__.py": "from . import _ops",
            f"_{name}.py": "",
            "metadata.json": json.dumps({"id": f"_{name}"}),
        }
        write(tmp_path / f"build/torch-stable-abi210-{name}-x86_64-linux", files)
    wheel = dist.pack_wheel(tmp_path, tmp_path / "build", tmp_path / "dist", "linux")
    assert wheel.name.startswith("tiny-1.0-cp39-abi3-linux_")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")

    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    if chosen is None:
        with pytest.raises(ImportError, match=r"is for CUDA 13, but torch has CUDA 12\.8"):
            __import__("tiny")
        return
    prefixed = __import__("tiny")._ops.add_op_namespace_prefix("op")
    loaded = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "tiny"}
    assert prefixed == f"_{chosen}::op" and set(loaded) == {"tiny", "tiny._ops", f"tiny._{chosen}"}
