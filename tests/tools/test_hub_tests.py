"""The stand-in for kernel-builder's test run, on a miniature project."""

from miniature import BARE_FILES, build_bare_release, edit, run, write

TEST = """
import importlib.util, pathlib, kernels, pytest

@pytest.mark.kernels_ci
def test_chosen():
    assert kernels.get_kernel("org/tiny", version=1).ANSWER == 41
    assert not any(map(importlib.util.find_spec, ["safetensors", "transformers", "matplotlib", "tools"]))
    assert not pathlib.Path(__file__).with_name("data.txt").exists()

def test_left_out():
    assert False
"""


def test_the_subset_sees_one_variant_and_neither_data_nor_other_packages(tmp_path):
    project = write(tmp_path, {**BARE_FILES, "tests/test_tiny.py": TEST, "tests/data.txt": ""})
    build_bare_release(project)
    (variant,) = (project / "build").iterdir()
    assert "1 passed, 1 deselected" in run("hub_tests", project, variant)

    edit(project / "tests/test_tiny.py", "kernels, pytest", "safetensors")
    assert "No module named 'safetensors'" in run("hub_tests", project, variant, succeeds=False)
