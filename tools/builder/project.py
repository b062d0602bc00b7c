"""build.toml, as far as the builder needs it."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CHECKOUT = Path(__file__).resolve().parents[2]
NATIVE_SUFFIXES = {".cpp", ".cu", ".cuh", ".h"}


class BuildError(Exception):
    """A failure whose message tells the user all there is to know."""


def read_toml(file: Path) -> dict[str, Any]:
    return tomllib.loads(file.read_text())


def parse_version(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split("."))


@dataclass(frozen=True)
class Section:
    """[torch] or one [kernel.*]: sources that share their flags."""

    name: str
    backend: str | None  # None for [torch], which every variant has
    sources: list[str]
    includes: list[str]
    cxx_flags: list[str]
    cuda_flags: list[str]
    capabilities: list[str]
    cuda_minver: tuple[int, ...]

    @property
    def has_device_code(self) -> bool:
        return any(source.endswith(".cu") for source in self.sources)

    @staticmethod
    def from_table(name: str, table: dict[str, Any]) -> Section:
        backend = table["language"].removeprefix("cpp-") if "language" in table else None
        if backend == "cuda" and not table.get("cuda-capabilities"):
            raise BuildError(f"[kernel.{name}] in build.toml must list its cuda-capabilities")
        return Section(
            name=name,
            backend=backend,
            sources=table["src"],
            includes=table.get("include", []),
            cxx_flags=table.get("cxx-flags", []),
            cuda_flags=table.get("cuda-flags", []),
            capabilities=table.get("cuda-capabilities", []),
            cuda_minver=parse_version(table.get("cuda-minver", "0")),
        )


@dataclass(frozen=True)
class Project:
    root: Path
    name: str
    version: int
    license: str
    repo_id: str | None  # on the Hub
    backends: list[str]
    stable_abi: dict[str, tuple[int, ...]]  # by backend
    sections: list[Section]

    @staticmethod
    def open(root: Path) -> Project:
        try:
            config = read_toml(root / "build.toml")
            general, torch = config["general"], config["torch"]
            tables = {"torch": torch, **config.get("kernel", {})}
            return Project(
                root=root.resolve(),
                name=general["name"],
                version=general["version"],
                license=general["license"],
                repo_id=general.get("hub", {}).get("repo-id"),
                backends=general["backends"],
                stable_abi={backend: parse_version(torch["stable-abi"][backend]) for backend in general["backends"]},
                sections=[Section.from_table(name, table) for name, table in tables.items()],
            )
        except KeyError as key:
            raise BuildError(f"build.toml lacks the key {key}") from None
        except (OSError, tomllib.TOMLDecodeError) as error:
            raise BuildError(f"cannot read build.toml: {error}") from None

    @property
    def package(self) -> Path:
        return self.root / "torch-ext" / self.name

    def python_files(self) -> list[Path]:
        return sorted(self.package.rglob("*.py"))

    def listed_sources(self) -> set[str]:
        return {source for section in self.sections for source in section.sources}

    def missing_sources(self) -> list[str]:
        return sorted(source for source in self.listed_sources() if not (self.root / source).is_file())

    def unlisted_sources(self) -> list[str]:
        """Sources and headers that no section names, in the top-level folders that hold those it does."""
        listed = self.listed_sources()
        folders = {self.root / Path(source).parts[0] for source in listed}
        found = (file for folder in folders for file in folder.rglob("*") if file.suffix in NATIVE_SUFFIXES)
        return sorted({file.relative_to(self.root).as_posix() for file in found} - listed)
