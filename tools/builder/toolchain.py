"""Finds what a build needs on this machine: torch's headers, ninja and the CUDA toolkit."""

from __future__ import annotations

import importlib.util
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from .project import BuildError, parse_version


def output_of(*command: str | Path) -> str:
    try:
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from None
    if result.returncode:
        raise BuildError(f"{shlex.join(map(str, command))} failed:\n{result.stdout}")
    return result.stdout


def torch_folder() -> Path:
    # Importing torch would take longer than a build with nothing to do.
    spec = importlib.util.find_spec("torch")
    # pip's build isolation hides the installed torch from imports, but using it saves a download of gigabytes.
    folder = Path(spec.origin).parent if spec and spec.origin else Path(sysconfig.get_path("platlib"), "torch")
    if not (folder / "version.py").is_file():
        raise BuildError("this Python has no torch; the CPU build of torch is enough for every variant")
    return folder


def torch_version() -> tuple[int, ...]:
    version = runpy.run_path(str(torch_folder() / "version.py"))["__version__"]
    return parse_version(".".join(version.split(".")[:2]))


def torch_cuda_version() -> tuple[int, ...] | None:
    version = runpy.run_path(str(torch_folder() / "version.py"))["cuda"]
    return parse_version(version) if version else None


def ninja_program() -> str:
    program = shutil.which("ninja", path=sysconfig.get_path("scripts")) or shutil.which("ninja")
    if program is None:
        raise BuildError("ninja was not found; `pip install ninja` provides it")
    return program


def cxx_command() -> list[str]:
    return shlex.split(os.environ.get("CXX", "g++"))


@dataclass(frozen=True)
class CudaToolkit:
    nvcc: str
    version: tuple[int, ...]  # major, minor
    include_flags: list[str]
    library_flags: list[str]

    @staticmethod
    def find() -> CudaToolkit | None:
        """The toolkit under CUDA_HOME if that is set, else the one whose nvcc is on PATH."""
        home = os.environ.get("CUDA_HOME")
        nvcc = shutil.which("nvcc", path=os.path.join(home, "bin") if home else None)
        if nvcc is None:
            return None
        # A dry run prints nvcc's own search paths, which differ between NVIDIA's, conda's and pip's layouts.
        settings = output_of(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull)
        return CudaToolkit(
            nvcc=nvcc,
            version=parse_version(re.findall(r"release (\d+\.\d+)", output_of(nvcc, "--version"))[0]),
            include_flags=shlex.split(" ".join(re.findall(r"^#\$ (?:SYSTEM_)?INCLUDES=(.*)", settings, re.M))),
            library_flags=shlex.split(" ".join(re.findall(r"^#\$ LIBRARIES=(.*)", settings, re.M))),
        )


def target_version_flag(stable_abi: tuple[int, ...]) -> str:
    """Hides whatever torch's headers gained after this version."""
    major, minor = stable_abi
    return f"-DTORCH_TARGET_VERSION={major << 56 | minor << 48:#018x}"
