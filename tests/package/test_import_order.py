"""A part of the package imports only from the parts on earlier rows, and from itself."""

import ast
from pathlib import Path

import pytest
from support import m3

ROWS = [
    ["_ops"],
    ["_core"],
    ["_state", "_conv", "_norm", "_selective", "_mix_streams", "_swiglu", "_loss"],
    ["_scan"],
    ["_mamba2", "_context"],
    ["_combined", "_layer"],
    ["_modules"],
    ["_model"],
    ["layers", "_old_names", "_flops", "_mamba_ssm"],
    ["__init__", "__main__"],
]
ROW_OF = {part: row for row, parts in enumerate(ROWS) for part in parts}
PACKAGE = Path(m3.__file__).parent
MODULES = sorted(file.relative_to(PACKAGE) for file in PACKAGE.rglob("*.py") if file.name != "_ops.py")


def imported_parts(module):
    folder = module.parts[:-1]
    for node in ast.walk(ast.parse((PACKAGE / module).read_text())):
        if isinstance(node, ast.ImportFrom) and node.level > len(folder):
            yield from [node.module.partition(".")[0]] if node.module else [alias.name for alias in node.names]


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_imports_point_to_earlier_rows(module):
    own = module.parts[0].removesuffix(".py")
    assert [part for part in imported_parts(module) if ROW_OF[part] >= ROW_OF[own]] == []
