"""Which of a section's cuda-capabilities a toolkit compiles, and which of them runs on a card."""

from __future__ import annotations

import re
from typing import NamedTuple

from .project import BuildError, parse_version

Card = tuple[int, ...]  # a compute capability: major, minor

# The cards that kernel-builder compiles for, by the first version of CUDA with that list.
TARGETS = {
    (12, 6): "7.0 7.2 7.5 8.0 8.6 8.7 8.9 9.0",
    (12, 8): "7.0 7.2 7.5 8.0 8.6 8.7 8.9 9.0 10.0 10.1 12.0",
    (13, 0): "7.5 8.0 8.6 8.7 8.9 9.0 10.0 11.0 12.0 12.1",
}


class Capability(NamedTuple):
    card: Card
    suffix: str  # "a" for the instructions of this card alone, "f" for those of its family
    has_ptx: bool

    @staticmethod
    def parse(name: str) -> Capability:
        match = re.fullmatch(r"(\d+\.\d)([af]?)(\+PTX)?", name)
        if match is None:
            raise BuildError(f"{name!r} is not a CUDA capability such as 8.0, 9.0a or 12.0+PTX")
        return Capability(parse_version(match[1]), match[2], bool(match[3]))

    def __str__(self) -> str:
        return card_name(self.card) + self.suffix + "+PTX" * self.has_ptx

    def runs_on(self, card: Card) -> bool:
        """Machine code also runs on later cards of its generation, and PTX on every later card."""
        if self.suffix == "a":
            return card == self.card
        return card >= self.card and (card[0] == self.card[0] or (self.has_ptx and not self.suffix))

    @property
    def architecture(self) -> str:
        return "{}{}{}".format(*self.card, self.suffix)

    def gencode_flags(self, source: Capability | None = None) -> list[str]:
        """With `source`, the code is compiled as for that older card, and only assembled for this one."""
        virtual = (source or self).architecture
        codes = [f"sm_{self.architecture}", *[f"compute_{virtual}"] * self.has_ptx]
        return [f"-gencode=arch=compute_{virtual},code={code}" for code in codes]


def card_name(card: Card) -> str:
    return "{}.{}".format(*card)


def parse_card(name: str, option: str = "--card") -> Card:
    """9.0a is the same card as 9.0."""
    if not re.fullmatch(r"\d+\.\d[af]?", name):
        raise BuildError(f"{option}: expected a compute capability such as 8.6 or 9.0, got {name!r}")
    return Capability.parse(name).card


def best_for(card: Card, capabilities: list[Capability]) -> Capability | None:
    """The code that the driver would choose on this card."""
    return max((capability for capability in capabilities if capability.runs_on(card)), default=None)


def compiled_by(toolkit: tuple[int, ...], names: list[str]) -> list[Capability]:
    """What kernel-builder keeps of a list: for each card that the toolkit targets, the newest entry that runs on it.

    So a +PTX that is newer than the toolkit is lost, and nothing takes its place.
    """
    first_version = max((version for version in TARGETS if version <= toolkit), default=min(TARGETS))
    targets = [parse_version(name) for name in TARGETS[first_version].split()]
    listed = [Capability.parse(name) for name in names]
    specific = {capability for capability in listed if capability.suffix and capability.card in targets}
    general = [capability for capability in listed if not capability.suffix]
    others = set(targets) - {capability.card for capability in specific}
    return sorted(specific | {best for card in others if (best := best_for(card, general))})


def cards_without_code(cards: list[Card], capabilities: list[Capability]) -> list[Card]:
    """A section that is all for particular cards, such as 9.0a, is a faster way on those and owes the rest nothing."""
    if capabilities and all(capability.suffix for capability in capabilities):
        return []
    return [card for card in cards if best_for(card, capabilities) is None]
