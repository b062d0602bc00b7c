"""What importing the package brings in."""

import subprocess
import sys
from pathlib import Path

from support import m3

PROGRAM = """
import sys, torch, torch.utils.flop_counter  # which imports triton if there is one
before = set(sys.modules)
import mamba3
print(*set(sys.modules) - before)
"""


def test_the_import_adds_neither_the_compiler_nor_another_library(tmp_path):
    (tmp_path / "mamba3").symlink_to(Path(m3.__file__).parent)
    added = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, check=True, capture_output=True, text=True)
    modules = added.stdout.split()
    assert "mamba3._scan" in modules and "torch._dynamo" not in modules
    assert {module.partition(".")[0] for module in modules} <= {"mamba3", "torch", *sys.stdlib_module_names}
