"""One build variant: its name, its id, and the sections and capabilities that go into it."""

from __future__ import annotations

import hashlib
import platform
from dataclasses import dataclass, field
from functools import cached_property

from .capabilities import Capability, Card, best_for, card_name, cards_without_code, compiled_by
from .project import BuildError, Project, Section
from .toolchain import CudaToolkit

MANYLINUX_SUFFIX = "-manylinux"


@dataclass(frozen=True)
class Variant:
    project: Project
    cuda: CudaToolkit | None = None  # None for the CPU variant
    defines: list[str] = field(default_factory=list)
    nvcc_flags: list[str] = field(default_factory=list)
    cards: list[Card] = field(default_factory=list)  # the only cards to compile for; empty for all
    manylinux: bool = False  # link for other machines, as a release is
    as_card: Card | None = None  # an older card, whose sources `cards` are to run

    @property
    def backend(self) -> str:
        return "cuda" if self.cuda else "cpu"

    @property
    def stable_abi(self) -> tuple[int, ...]:
        return self.project.stable_abi[self.backend]

    @property
    def name(self) -> str:
        return variant_name(self.project, self.cuda.version if self.cuda else None)

    @property
    def macros(self) -> list[str]:
        return self.defines + (["MAMBA3_AS_CARD={}{}".format(*self.as_card)] if self.as_card else [])

    @property
    def cache_name(self) -> str:
        """Extra flags get their own objects, so that a debug build does not evict the plain one."""
        extras = self.macros + self.nvcc_flags + [card_name(card) for card in self.cards]
        name = self.name + MANYLINUX_SUFFIX if self.manylinux else self.name
        return f"{name}-{_short_hash([flag.encode() for flag in extras])}" if extras else name

    @cached_property
    def sections(self) -> list[Section]:
        return [
            section
            for section in self.project.sections
            if section.backend in (None, self.backend) and (not self.cuda or section.cuda_minver <= self.cuda.version)
        ]

    @cached_property
    def id(self) -> str:
        """Names the extension and its op namespace. It follows the sources, so two builds can share a process."""
        return _build_id(self.project, self.backend, self.cache_name)

    def capabilities(self, section: Section) -> list[Capability]:
        """What this section is compiled for."""
        if not (self.cuda and section.capabilities):
            return []
        compiled = compiled_by(self.cuda.version, section.capabilities)
        if not compiled:
            raise BuildError(
                f"{self.cuda.nvcc} knows none of the capabilities of [kernel.{section.name}], "
                f"{', '.join(section.capabilities)}; use a newer toolkit or give the section a cuda-minver"
            )
        if not self.cards:
            return compiled
        if unserved := cards_without_code(self.cards, compiled):
            raise BuildError(
                f"--card {card_name(unserved[0])}: [kernel.{section.name}] has no code that runs on this card; "
                f"with this toolkit it has {', '.join(map(str, compiled))}"
            )
        # A section that serves none of the cards still has to link.
        return self._for_cards(compiled) or compiled[:1]

    def gencode_flags(self, section: Section) -> list[str]:
        """A section with no code for `as_card`, such as one for 9.0a alone, is compiled as usual and never runs."""
        source = None
        if self.cuda and self.as_card:
            if not self.cards or not (8, 0) <= self.as_card < min(self.cards):
                raise BuildError(f"--as-card {card_name(self.as_card)}: expected 8.0 or later, and a newer --card")
            source = best_for(self.as_card, compiled_by(self.cuda.version, section.capabilities))
        return [flag for capability in self.capabilities(section) for flag in capability.gencode_flags(source)]

    def archs(self) -> list[str]:
        """For metadata.json. The loader accepts a card if any one of these runs on it."""
        compiled = sorted({capability for section in self.sections for capability in self.capabilities(section)})
        if self.cards:  # the newest entry for a card is the one that every section can honour
            compiled = self._for_cards(compiled)
        return [str(capability) for capability in compiled]

    def _for_cards(self, capabilities: list[Capability]) -> list[Capability]:
        """The best for each card, with its PTX only if a card of a later generation needs that."""
        chosen = [(card, best) for card in self.cards if (best := best_for(card, capabilities))]
        needs_ptx = {best for card, best in chosen if card[0] != best.card[0]}
        return sorted({best._replace(has_ptx=best in needs_ptx) for _, best in chosen})


def variant_name(project: Project, cuda_version: tuple[int, ...] | None) -> str:
    compute = "cu{}{}".format(*cuda_version) if cuda_version else "cpu"
    stable_abi = project.stable_abi["cuda" if cuda_version else "cpu"]
    return "torch-stable-abi{}{}-{}-{}-linux".format(*stable_abi, compute, platform.machine())


def release_id(project: Project, backend: str, name: str) -> str:
    """The id that variant `name` has if it was built from these sources with --manylinux, for every card."""
    return _build_id(project, backend, name + MANYLINUX_SUFFIX)


def _build_id(project: Project, backend: str, cache_name: str) -> str:
    root = project.root
    sections = [section for section in project.sections if section.backend in (None, backend)]
    sources = sorted({root / source for section in sections for source in section.sources})
    parts = [cache_name.encode()]
    for file in [root / "build.toml", *sources, *project.python_files()]:
        parts += [file.relative_to(root).as_posix().encode(), file.read_bytes()]
    return f"_{project.name}_{backend}_{_short_hash(parts)}"


def _short_hash(parts: list[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:10]
