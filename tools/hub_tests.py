"""Run the kernels_ci tests as kernel-builder does: from a copy of their Python files, on one variant, and in an
environment that holds only torch, kernels, pytest and what those require.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from packaging.requirements import Requirement

from .builder.project import CHECKOUT, Project

PACKAGES = ["torch", "kernels", "pytest"]


def installed_files(names: list[str]) -> set[Path]:
    """The top-level files and folders of these distributions and of all that they require."""
    paths, seen, waiting = set(), set(), [(name, "") for name in names]
    while waiting:
        name, extra = wanted = waiting.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        distribution = importlib.metadata.distribution(name)
        tops = {file.parts[0] for file in distribution.files or []} - {"..", "__pycache__"}
        paths |= {Path(str(distribution.locate_file(top))) for top in tops}
        for requirement in map(Requirement, distribution.requires or []):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                waiting += [(requirement.name, its_extra) for its_extra in ["", *requirement.extras]]
    return paths


def bare_python(folder: Path) -> Path:
    """A new environment, with links to this one's copies of PACKAGES."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(folder)}))
    for path in installed_files(PACKAGES):
        (site / path.name).symlink_to(path)
    return folder / "bin" / "python"


def run(project: Project, variant: Path, options: list[str]) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        tests, variants = Path(scratch, "source", "tests"), Path(scratch, "variants")
        for file in (project.root / "tests").rglob("*.py"):
            copy = tests / file.relative_to(project.root / "tests")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
        loaded = shutil.copytree(variant, variants / variant.name)
        # The variant itself, since PyPI's torch would look for a CUDA one in the folder above even without a GPU.
        settings = {"PYTHONPATH": str(loaded), "LOCAL_KERNELS": f"{project.repo_id}={loaded}"}
        pytest = [str(bare_python(Path(scratch, "python"))), "-m", "pytest", "-p", "no:cacheprovider"]
        command = [*pytest, str(tests), "-m", "kernels_ci", *options]
        return subprocess.run(command, cwd=scratch, env={**os.environ, **settings}, check=False).returncode


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.hub_tests", description=__doc__, allow_abbrev=False)
    parser.add_argument("variant", type=Path, help="a folder in build/; other options go to pytest")
    parser.add_argument("--project", type=Path, default=CHECKOUT, help="the folder of build.toml")
    arguments, options = parser.parse_known_args()
    if not (arguments.variant / "metadata.json").is_file():
        sys.exit(f"error: {arguments.variant} is not a built variant")
    sys.exit(run(Project.open(arguments.project), arguments.variant.resolve(), options))


if __name__ == "__main__":
    main()
