"""What users stored with a release opens whole, and gives the results that it gave. See released/README.md."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import TOLERANCES, error, m3

RELEASED = Path(__file__).with_name("released")
FOLDER = RELEASED / "1.0.0"
RECORDED = torch.load(FOLDER / "results.pt", weights_only=True)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """Pickles name the package `mamba3`, and one process cannot import a build under two names."""
    site = tmp_path_factory.mktemp("site")
    (site / "mamba3").symlink_to(Path(m3.__file__).parent)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, RELEASED / "stored_files.py", "read", FOLDER, site / "results.pt"]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, check=True)
    return torch.load(site / "results.pt", weights_only=True)


def differences(got, want, where):
    """A result may gain entries, as a configuration gains fields."""
    if isinstance(want, dict):
        for key, value in want.items():
            yield from differences(got[key], value, f"{where}/{key}") if key in got else [f"{where}: no {key}"]
    elif not isinstance(want, torch.Tensor):
        if got != want:
            yield f"{where}: {got} instead of {want}"
    elif got.dtype != want.dtype or not error(got, want) <= TOLERANCES[torch.float32].output:
        yield f"{where}: {got.dtype} with an error of {error(got, want):.1e}"


@pytest.mark.parametrize("reader", RECORDED)
def test_stored_files_give_the_recorded_results(reader, found):
    if isinstance(found[reader], str):
        pytest.fail(found[reader], pytrace=False)
    assert not list(differences(found[reader], RECORDED[reader], reader))
