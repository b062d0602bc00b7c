"""Which cards a build holds code for, with each toolkit and with --card. Nothing is compiled."""

import pytest
from miniature import FILES, REPOSITORY, run, write

from tools import check_config
from tools.builder.capabilities import compiled_by, parse_card
from tools.builder.project import BuildError, Project
from tools.builder.toolchain import CudaToolkit
from tools.builder.variant import Variant


def variant_for(cards, toolkit=(13, 0), as_card=None):
    cuda = CudaToolkit("nvcc", toolkit, [], [])
    return Variant(Project.open(REPOSITORY), cuda, cards=[parse_card(card) for card in cards.split()], as_card=as_card)


def compiled(variant, name):
    (section,) = [section for section in variant.sections if section.name == name]
    return " ".join(map(str, variant.capabilities(section)))


# The results are those of kernel-builder's CMake function, cuda_archs_loose_intersection.
@pytest.mark.parametrize(
    ("toolkit", "listed", "kept"),
    [
        ((12, 6), "8.0 9.0 10.0 12.0+PTX", "8.0 9.0"),
        ((12, 6), "8.0 9.0+PTX 10.0 12.0+PTX", "8.0 9.0+PTX"),
        ((12, 9), "8.0 9.0+PTX 10.0 12.0+PTX", "8.0 9.0+PTX 10.0 12.0+PTX"),
        ((13, 2), "7.0 8.0 10.0 10.3 12.1", "7.0 8.0 10.0 12.1"),
        ((12, 6), "8.0 9.0 9.0a", "8.0 9.0a"),
        ((12, 6), "10.0a", ""),
    ],
)
def test_a_toolkit_keeps_what_kernel_builder_keeps(toolkit, listed, kept):
    assert " ".join(map(str, compiled_by(toolkit, listed.split()))) == kept


def test_every_toolkit_leaves_code_for_every_card():
    assert list(check_config.unserved_cards(Project.open(REPOSITORY))) == []


@pytest.mark.parametrize(
    ("cards", "toolkit", "portable", "step", "archs"),
    [
        ("9.0", (13, 0), "9.0", "9.0", "9.0a"),
        ("9.0a", (13, 0), "9.0", "9.0", "9.0a"),
        ("8.0", (13, 0), "8.0", "8.0", "8.0"),
        ("8.7", (13, 0), "8.6", "8.0", "8.6"),
        ("10.3", (13, 0), "10.0", "10.0", "10.0"),
        ("11.0", (13, 0), "9.0+PTX", "9.0+PTX", "9.0+PTX"),
        ("12.1", (13, 0), "12.0", "12.0", "12.0"),
        ("12.1", (12, 6), "9.0+PTX", "9.0+PTX", "9.0+PTX"),
        ("8.9 9.0 11.0", (13, 0), "8.6 9.0+PTX", "8.0 9.0+PTX", "8.6 9.0+PTX 9.0a"),
    ],
)
def test_a_card_gets_what_serves_it_and_the_metadata_claims_no_other(cards, toolkit, portable, step, archs):
    variant = variant_for(cards, toolkit)
    assert (compiled(variant, "portable"), compiled(variant, "step")) == (portable, step)
    assert variant.archs() == archs.split()


def test_an_older_cards_sources_are_assembled_for_this_one():
    variant = variant_for("9.0", as_card=(8, 6))
    flags = {section.name: variant.gencode_flags(section) for section in variant.sections if section.backend}
    assert flags["portable"] == ["-gencode=arch=compute_86,code=sm_90"]
    assert flags["step"] == ["-gencode=arch=compute_80,code=sm_90"]
    assert flags["hopper"] == ["-gencode=arch=compute_90a,code=sm_90a"]
    assert variant.macros == ["MAMBA3_AS_CARD=86"]
    assert variant.cache_name != variant_for("9.0").cache_name


@pytest.mark.parametrize(("cards", "as_card"), [("", (8, 0)), ("8.6", (9, 0)), ("9.0", (9, 0)), ("9.0", (7, 5))])
def test_only_an_older_card_with_kernels_can_be_stood_in_for(cards, as_card):
    variant = variant_for(cards, as_card=as_card)
    with pytest.raises(BuildError, match="--as-card"):
        variant.gencode_flags(variant.sections[-1])


def test_a_full_build_also_loads_on_cards_that_take_the_torch_path():
    assert "7.5+PTX" in variant_for("").archs()


@pytest.mark.parametrize("cards", ["7.5", "6.1", "7.5 9.0"])
def test_a_card_that_no_kernel_runs_on_is_refused(cards):
    with pytest.raises(BuildError, match=rf"--card {cards[:3]}: .* has no code that runs on this card"):
        variant_for(cards).archs()


@pytest.mark.parametrize("card", ["90", "sm_90", "H100", "8.0,9.0"])
def test_a_misspelt_card_is_refused(tmp_path, card):
    output = run("builder", write(tmp_path, FILES), "--card", card, succeeds=False)
    assert f"expected a compute capability such as 8.6 or 9.0, got '{card}'" in output
