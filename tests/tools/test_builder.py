"""The builder and the build.toml check, run as commands on a miniature project."""

import json
import re
import shutil
from pathlib import Path

import pytest
from kernels import get_local_kernel
from miniature import FILES, edit, run, write

needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")


@pytest.fixture
def project(tmp_path):
    return write(tmp_path / "with space", FILES)


def compiled(output):
    return {Path(source).name for source in re.findall(r"\] (?:c\+\+|nvcc) (\S+)", output)}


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


SPILLING_KERNEL = """
__global__ void __launch_bounds__(1024, 2) crowded(volatile float* data) {  // 64 values for 32 registers
  float held[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) held[i] = data[threadIdx.x];
#pragma unroll
  for (int i = 0; i < 64; ++i) data[threadIdx.x] = held[i];
}
"""


@needs_nvcc
def test_a_spill_fails_the_build_only_in_a_named_kernel(project):
    edit(project / "native/fill.cu", "__global__", SPILLING_KERNEL + "__global__")

    def build(rules, succeeds):
        write(project, {"rules": rules})
        return run("builder", project, "--backend=cuda", "--spill-free", project / "rules", succeeds=succeeds)

    assert "None of the 1 kernels" in build("# a comment\nsm_80 fil*\nsm_90 crowded  # not compiled\n", succeeds=True)
    assert re.search(r"failed:\n  sm_80: .* spills [1-9].*: crowded\n", build("sm_* *", succeeds=False))
    assert "no kernel matches `sm_80 renamed`" in build("sm_80 renamed", succeeds=False)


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
        ('"8.0+PTX"', '"8.0", "9.0", "10.0", "12.0+PTX"', "CUDA 13.0, [kernel.fill] has no code for 11.0"),
        ('"8.0+PTX"', '"sm_80"', "'sm_80' is not a CUDA capability"),
    ],
)
def test_check_config_names_the_problem(project, old, new, complaint):
    run("check_config", project)
    edit(project / "build.toml", old, new)
    assert complaint in run("check_config", project, succeeds=False)
