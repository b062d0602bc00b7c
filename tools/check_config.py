"""Check that build.toml passes the official parser, lists exactly the sources that exist, and serves every card."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from kernels._rust import Build

from .builder.capabilities import TARGETS, Card, card_name, cards_without_code, compiled_by
from .builder.project import CHECKOUT, BuildError, Project

CARDS: list[Card] = [(8, 0), (8, 6), (8, 7), (8, 9), (9, 0), (10, 0), (10, 3), (11, 0), (12, 0), (12, 1)]


def unserved_cards(project: Project) -> Iterator[str]:
    """The loader accepts a card that any one section serves, so such a build would load and then fail to launch."""
    for section in project.sections:
        for toolkit in TARGETS:
            if not section.has_device_code or section.cuda_minver > toolkit:
                continue
            if cards := cards_without_code(CARDS, compiled_by(toolkit, section.capabilities)):
                names = ", ".join(map(card_name, cards))
                yield "with CUDA {}.{}, [kernel.{}] has no code for {}".format(*toolkit, section.name, names)


def problems(root: Path) -> list[str]:
    try:
        Build.open(root)
        project = Project.open(root)
        unserved = list(unserved_cards(project))
    except (ValueError, BuildError) as error:
        return [str(error)]
    return [
        *(f"{source} is listed but does not exist" for source in project.missing_sources()),
        *(f"{source} is not listed, so the Nix build would not see it" for source in project.unlisted_sources()),
        *unserved,
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tools.check_config", description=__doc__)
    parser.add_argument("--project", type=Path, default=CHECKOUT, help="the folder of build.toml")
    if found := problems(parser.parse_args().project):
        sys.exit("\n".join(f"build.toml: {problem}" for problem in found))
    print("build.toml is valid, lists every source and header, and leaves code for every card.")
