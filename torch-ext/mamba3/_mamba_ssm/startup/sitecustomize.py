"""Turns the alias on in a new process, once that asks for `mamba_ssm`. Until then not even torch is imported."""

import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from types import ModuleType
from typing import Any, Optional

VARIABLE = "MAMBA3_ALIAS"
VERSIONS = {"mamba_ssm": "2.3.2.post1", "causal_conv1d": "1.6.1"}  # those whose interface is offered


def read_settings() -> dict[str, Any]:
    """Empty in another Python environment, which may have another torch or the real package."""
    settings = json.loads(os.environ.get(VARIABLE) or "{}")
    return settings if settings.get("prefix") == sys.prefix else {}


def package_of(distribution: Optional[str]) -> str:
    return (distribution or "").lower().replace("-", "_")


class DeferredAlias:
    """Stands in `sys.meta_path` before the alias's own finder exists."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.origin, self.hub_id = settings["origin"], settings["hub_id"]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == self.hub_id:  # pickles name a Hub build by its id
            return importlib.machinery.ModuleSpec(name, self)  # type: ignore[arg-type]
        return self._finder().find_spec(name) if name in VERSIONS else None

    def find_distributions(self, context: Any = None) -> Any:
        is_ours = package_of(getattr(context, "name", None)) in VERSIONS
        return self._finder().find_distributions(context) if is_ours else []

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        del sys.modules[placeholder.__name__]
        self._package()

    def _finder(self) -> Any:
        return importlib.import_module("._mamba_ssm.alias", self._package().__name__).install()

    def _package(self) -> ModuleType:
        if self.hub_id is not None:
            # `kernels` refuses a build that it finds imported behind its back.
            kernels, pathlib = importlib.import_module("kernels"), importlib.import_module("pathlib")
            return sys.modules.get(self.hub_id) or kernels.get_local_kernel(pathlib.Path(self.origin).parent)
        # A program may well have a mamba3.py of its own. Then ours goes by another name.
        found = importlib.util.find_spec("mamba3")
        is_taken = found is not None and os.path.realpath(found.origin or "") != os.path.realpath(self.origin)
        name = "_mamba3" if is_taken else "mamba3"
        if name not in sys.modules:
            spec: Any = importlib.util.spec_from_file_location(name, self.origin)
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
        return sys.modules[name]


def _run_hidden_sitecustomize() -> None:
    """Python runs only the first on its path, and an installation may have one of its own."""
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    spec: Any = importlib.machinery.PathFinder.find_spec(__name__, later)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if _settings := read_settings():
        sys.meta_path.insert(0, DeferredAlias(_settings))
    _run_hidden_sitecustomize()
