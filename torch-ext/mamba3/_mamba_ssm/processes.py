"""How the alias reaches the Python processes that this one starts: spawned workers, ranks and plain subprocesses."""

import json
import os
import sys
from pathlib import Path
from typing import Any, Optional

from .._ops import add_op_namespace_prefix
from .startup.sitecustomize import VARIABLE

_STARTUP = str(Path(__file__).absolute().with_name("startup"))


def pass_on(A_activation: Optional[str]) -> None:
    package: Any = sys.modules[__name__.rsplit(".", 2)[0]]
    is_from_hub = add_op_namespace_prefix("") == f"{package.__name__}::"
    settings = {
        "prefix": sys.prefix,
        "origin": os.path.abspath(package.__spec__.origin),
        "hub_id": package.__name__ if is_from_hub else None,
        "A_activation": A_activation,
    }
    os.environ[VARIABLE] = json.dumps(settings)
    others = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *[folder for folder in others if folder != _STARTUP]])
