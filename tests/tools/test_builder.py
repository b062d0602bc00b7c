"""The builder and the build.toml check, run as commands on a miniature project."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from kernels import get_local_kernel

REPOSITORY = Path(__file__).parents[2]

needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")

FILES = {
    "build.toml": """
[general]
name = "tiny"
version = 1
edition = 6
license = "Apache-2.0"
backends = ["cpu", "cuda"]

[torch]
stable-abi = { cpu = "2.10", cuda = "2.10" }
include = ["native"]
src = ["torch-ext/binding.cpp", "native/answer.cpp", "native/answer.h", "native/value.h"]

[kernel.fill]
language = "cpp-cuda"
depends = ["torch"]
cuda-capabilities = ["8.0", "99.0+PTX"]
src = ["native/fill.cu", "native/value.h"]

[kernel.future]
language = "cpp-cuda"
depends = ["torch"]
cuda-minver = "99.0"
cuda-capabilities = ["99.0"]
src = ["native/future.cu"]
""",
    "torch-ext/binding.cpp": """
#include <torch/csrc/stable/library.h>
#include "answer.h"
#include "registration.h"
STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, m) { m.def("answer() -> int"); }
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, m) {
  m.impl("answer", TORCH_BOX(&answer));
}
REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
""",
    "torch-ext/tiny/__init__.py": "from ._ops import add_op_namespace_prefix, ops\n",
    "native/answer.h": "#include <cstdint>\nint64_t answer();\n",
    "native/answer.cpp": '#include "answer.h"\n#include "value.h"\nint64_t answer() { return VALUE; }\n',
    "native/value.h": "#ifndef VALUE\n#define VALUE 41\n#endif\n",
    "native/fill.cu": '#include "value.h"\n__global__ void fill(int* out) { int forgotten; *out = VALUE; }\n',
    "native/future.cu": "#error no toolkit is new enough to compile this\n",
}


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "with space"
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def run(tool, project, *options, succeeds=True, **environment):
    result = subprocess.run(
        [sys.executable, "-m", f"tools.{tool}", "--project", project, *options],
        cwd=REPOSITORY,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (result.returncode == 0) == succeeds, result.stdout
    return result.stdout


def compiled(output):
    return {Path(source).name for source in re.findall(r"\] (?:c\+\+|nvcc) (\S+)", output)}


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_without_nvcc_the_cpu_variant_is_built_and_follows_its_sources(project, tmp_path):
    no_toolkit = {"CUDA_HOME": str(tmp_path)}
    assert "only the CPU variant" in run("builder", project, **no_toolkit)
    first = get_local_kernel(project, backend="cpu")
    assert first.ops.answer() == 41
    assert first.add_op_namespace_prefix("answer") == first.ops.answer.default.name()

    edit(project / "native/value.h", "41", "42")
    assert compiled(run("builder", project, **no_toolkit)) == {"answer.cpp", "binding.cpp"}
    (variant,) = (project / "build").iterdir()
    assert len(list(variant.glob("*.so"))) == 1
    shutil.copytree(project / "build", tmp_path / "second/build")
    assert get_local_kernel(tmp_path / "second", backend="cpu").ops.answer() == 42
    assert first.ops.answer() == 41


def test_defines_reach_the_sources_and_the_chosen_folder(project, tmp_path):
    run("builder", project, "--backend=cpu", "-DVALUE=7", f"--output={tmp_path / 'debug/build'}")
    assert get_local_kernel(tmp_path / "debug", backend="cpu").ops.answer() == 7
    assert not (project / "build").exists()


@needs_nvcc
def test_cuda_variant_is_incremental_and_cut_to_the_toolkit(project):
    output = run("builder", project, "--backend=cuda")
    assert compiled(output) == {"answer.cpp", "binding.cpp", "fill.cu"}
    assert re.search(r"sm_80: +\d+ registers, spills 0 B .*: fill\n", output)
    assert '"forgotten" was declared but never referenced' in output
    (metadata,) = project.glob("build/torch-stable-abi210-cu*/metadata.json")
    assert json.loads(metadata.read_text())["backend"] == {"type": "cuda", "archs": ["8.0+PTX"]}

    output = run("builder", project, "--backend=cuda", "--resources")
    assert not compiled(output)
    assert "registers" in output

    edit(project / "torch-ext/tiny/__init__.py", "\n", "  # a new id\n")
    assert compiled(run("builder", project, "--backend=cuda")) == {"binding.cpp"}

    edit(project / "native/value.h", "41", "misspelt")
    edit(project / "native/answer.cpp", "VALUE", "0")
    assert '"misspelt" is undefined' in run("builder", project, "--backend=cuda", succeeds=False)


def test_an_undefined_function_fails_the_build(project):
    edit(project / "native/answer.cpp", "answer()", "other()")
    assert "defines:\n  answer()" in run("builder", project, "--backend=cpu", succeeds=False)
    assert not (project / "build").exists()


def test_asking_for_cuda_without_nvcc_is_an_error(project, tmp_path):
    assert "needs nvcc" in run("builder", project, "--backend=cuda", succeeds=False, CUDA_HOME=str(tmp_path))


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"native/answer.h", ', "", "native/answer.h is not listed"),
        ('"native/answer.h"', '"native/answer.h", "native/gone.h"', "native/gone.h is listed but does not exist"),
        ("cuda-minver", "cuda-minimum", "cuda-minimum"),
    ],
)
def test_check_config_names_the_problem(project, old, new, complaint):
    run("check_config", project)
    edit(project / "build.toml", old, new)
    assert complaint in run("check_config", project, succeeds=False)
