"""Build the kernel variants that build.toml describes."""

from __future__ import annotations

import argparse
import fcntl
import os
import shlex
import sys
from pathlib import Path

from .capabilities import parse_card
from .extension import build_extension, nvcc_logs
from .layout import write_variant
from .project import CHECKOUT, BuildError, Project
from .resources import check_spills, kernels_in, summarise
from .toolchain import CudaToolkit, torch_cuda_version, torch_version
from .variant import Variant


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.builder", description=__doc__)
    option = parser.add_argument
    option("--backend", action="append", choices=["cpu", "cuda"], help="repeatable; default: all that can be built")
    option("--project", type=Path, default=CHECKOUT, help="the folder that holds build.toml")
    option("--output", type=Path, help="where the variants go; default: build/ in the project")
    option("--cache", type=Path, help="where the objects go; default: .cache/build/ in the project")
    option("--card", action="append", default=[], metavar="9.0", help="repeatable; compile for these cards only")
    option("--as-card", metavar="8.0", help="for tests: compile this older card's sources, and assemble for --card")
    option("-D", "--define", action="append", default=[], metavar="NAME[=VALUE]", help="a macro for every source")
    option("--nvcc-flags", type=shlex.split, default=[], help="extra flags, as in --nvcc-flags='-lineinfo -G'")
    option("--manylinux", action="store_true", help="link for other machines: static libstdc++, stripped, no rpath")
    option("--spill-free", type=Path, metavar="FILE", help="fail if a kernel that this file names spills registers")
    option("-j", "--jobs", type=int, default=len(os.sched_getaffinity(0)), help="default: one per core")
    option("--resources", action="store_true", help="print registers and spills of all kernels, not only new ones")
    option("-v", "--verbose", action="store_true", help="print the compilers' command lines")
    return parser.parse_args()


def warn_if_torch_cannot_load(cuda: CudaToolkit) -> None:
    torch_cuda = torch_cuda_version()
    if torch_cuda and (torch_cuda[0] != cuda.version[0] or torch_cuda < cuda.version):
        message = "warning: torch here is built for CUDA {}.{} and will not load a variant built with CUDA {}.{}"
        print(message.format(*torch_cuda[:2], *cuda.version), file=sys.stderr)


def choose_variants(project: Project, arguments: argparse.Namespace) -> list[Variant]:
    variants = []
    cards = sorted({parse_card(name) for name in arguments.card})
    as_card = parse_card(arguments.as_card, "--as-card") if arguments.as_card else None
    for backend in arguments.backend or project.backends:
        if backend not in project.backends:
            raise BuildError(f"build.toml has no {backend} backend")
        if backend == "cpu":
            variants.append(Variant(project, defines=arguments.define, manylinux=arguments.manylinux))
        elif cuda := CudaToolkit.find():
            warn_if_torch_cannot_load(cuda)
            flags = arguments.define, arguments.nvcc_flags
            variants.append(Variant(project, cuda, *flags, cards, arguments.manylinux, as_card))
        elif arguments.backend:
            raise BuildError("the CUDA variant needs nvcc, in CUDA_HOME/bin if that is set or else on PATH")
        else:
            print("No nvcc was found (in CUDA_HOME or on PATH), so only the CPU variant is built.", flush=True)
    return variants


def build(variant: Variant, arguments: argparse.Namespace) -> None:
    root = variant.project.root
    cache = (arguments.cache or root / ".cache" / "build") / variant.cache_name
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two ninjas in one folder would corrupt its log
        logs = nvcc_logs(variant, cache)
        written_before = {log: log.stat().st_mtime_ns for log in logs.values() if log.exists()}
        extension = build_extension(variant, cache, arguments.jobs, arguments.verbose)
        for source, log in logs.items():
            if arguments.resources or log.stat().st_mtime_ns != written_before.get(log):
                print(source, *summarise(log.read_text()), sep="\n  ", flush=True)
        if arguments.spill_free and variant.cuda:
            kernels = [kernel for log in logs.values() for kernel in kernels_in(log.read_text())]
            named = check_spills(kernels, arguments.spill_free.read_text())
            print(f"None of the {named} kernels that {arguments.spill_free} names spills.", flush=True)
        folder = write_variant(variant, extension, arguments.output or root / "build")
    print(f"Built {folder} ({variant.id})", flush=True)


def main() -> None:
    arguments = parse_arguments()
    try:
        project = Project.open(arguments.project)
        if missing := project.missing_sources():
            raise BuildError(f"build.toml lists files that do not exist: {', '.join(missing)}")
        if torch_version() < (needed := max(project.stable_abi.values())):
            raise BuildError("building needs torch {}.{} or later".format(*needed))
        if unlisted := project.unlisted_sources():
            print(f"warning: not listed in build.toml: {', '.join(unlisted)}", file=sys.stderr)
        for variant in choose_variants(project, arguments):
            build(variant, arguments)
    except (BuildError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
