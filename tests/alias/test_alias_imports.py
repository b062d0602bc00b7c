"""What `alias_mamba_ssm` makes importable, and what libraries find when they look for the real packages."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
import types
from pathlib import Path

import pytest
from support import m3

pytestmark = pytest.mark.usefixtures("mamba_ssm")
OFFICIAL = Path(__file__).with_name("official_arguments.txt").read_text().splitlines()[1:]


@pytest.mark.parametrize("line", OFFICIAL, ids=lambda line: line.split()[0])
def test_a_name_takes_the_official_arguments_in_their_order(line):
    path, *arguments = line.split()
    module, _, name = path.rpartition(".")
    value = getattr(importlib.import_module(module), name)
    assert callable(value)
    assert list(inspect.signature(value).parameters)[: len(arguments)] == arguments


def test_modules_are_attributes_of_their_packages(mamba_ssm):
    assert mamba_ssm.ops.triton.layer_norm.rms_norm_fn is m3.rms_norm_fn
    assert mamba_ssm.ops.triton.ssd_combined.mamba_chunk_scan_combined is m3.mamba_chunk_scan_combined
    everything = {}
    exec("from mamba_ssm import *", everything)
    assert everything["selective_scan_fn"] is m3.selective_scan_fn


@pytest.mark.parametrize(("name", "version"), [("mamba_ssm", "2.3.2.post1"), ("causal_conv1d", "1.6.1")])
def test_probes_find_the_version_whose_interface_is_offered(name, version):
    assert importlib.util.find_spec(name).submodule_search_locations is not None
    module = importlib.reload(importlib.import_module(name))
    assert module.__version__ == version and Path(module.__file__).is_file()
    assert importlib.metadata.version(name) == importlib.metadata.version(name.replace("_", "-")) == version
    assert not hasattr(module, "absent") and importlib.util.find_spec(f"{name}.absent") is None
    assert "An alias of mamba3" not in [each.metadata.get("Summary") for each in importlib.metadata.distributions()]


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("from mamba_ssm.ops.triton.ssd_chunk_state import _chunk_cumsum_fwd", "private stage"),
        ("from mamba_ssm.ops.triton import ssd_bmm", "private stage"),
        ("from mamba_ssm.ops.triton.ssd_combined import _mamba_chunk_scan_combined_fwd", "private stage"),
        ("import causal_conv1d.cpp_functions", "private stage"),
        ("from mamba_ssm.distributed.tensor_parallel import ColumnParallelLinear", "tensor parallelism"),
        ("from mamba_ssm.modules.ssd_minimal import segsum", "not among the names"),
    ],
)
def test_what_is_not_offered_says_why(statement, reason):
    with pytest.raises(ImportError, match=reason):
        exec(statement)


def test_a_second_call_changes_nothing(mamba_ssm):
    finders = list(sys.meta_path)
    m3.alias_mamba_ssm()
    assert sys.meta_path == finders and sys.modules["mamba_ssm"] is mamba_ssm


@pytest.mark.parametrize("name", ["mamba_ssm", "causal_conv1d", "mamba_ssm.ops.triton.softplus"])
def test_it_raises_once_the_real_package_is_imported(name):
    sys.modules[name] = types.ModuleType(name)
    with pytest.raises(RuntimeError, match=f"{name} is already imported"):
        m3.alias_mamba_ssm()


def test_an_unknown_activation_is_refused():
    with pytest.raises(ValueError, match="A_activation: expected one of"):
        m3.alias_mamba_ssm("relu")
