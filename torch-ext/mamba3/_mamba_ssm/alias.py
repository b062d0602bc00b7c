"""`alias_mamba_ssm`, and the finder that serves the official import paths."""

import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, Optional

from .._layer.mixer import A_ACTIVATIONS
from . import paths, refusals
from .layer import Mamba3, take_over
from .processes import pass_on
from .startup.sitecustomize import VERSIONS, package_of

_PACKAGES = {path[:index] for path in paths.MODULES for index, letter in enumerate(path) if letter == "."}
_PATHS = sorted({*_PACKAGES, *paths.MODULES})


def alias_mamba_ssm(A_activation: Optional[str] = None) -> None:
    """Make `import mamba_ssm` and `import causal_conv1d` give this package, here and in the processes started later.

    Args:
        A_activation: for each `mamba_ssm.Mamba3` that is built without one. Weights trained with mamba-ssm 2.3.2.post1
            from PyPI need "softplus". None keeps what an earlier call chose.
    """
    if A_activation is not None and A_activation not in A_ACTIVATIONS:
        raise ValueError(f"A_activation: expected one of {A_ACTIVATIONS} or None, got {A_activation!r}")
    for name, module in list(sys.modules.items()):
        # A package whose import failed leaves some of its modules behind.
        if name.partition(".")[0] in VERSIONS and getattr(module, "__loader__", None) is not _FINDER:
            raise RuntimeError(
                f"{name} is already imported, from {getattr(module, '__file__', 'an unknown place')}. Call "
                "alias_mamba_ssm() before anything imports it, or run the program with `python -m mamba3`"
            )
    install()
    take_over(A_activation or Mamba3.default_activation)
    pass_on(Mamba3.default_activation)


def install() -> "Finder":
    # A new list, because an import that is under way may be reading the old one.
    sys.meta_path = [_FINDER, *[finder for finder in sys.meta_path if finder is not _FINDER]]
    return _FINDER


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Optional[Sequence[str]] = None, target: Optional[ModuleType] = None
    ) -> Optional[importlib.machinery.ModuleSpec]:
        if name.partition(".")[0] not in VERSIONS:
            return None
        if name not in _PATHS:
            if (reason := refusals.reason_for(name)) is None:
                return None
            raise ModuleNotFoundError(reason, name=name)
        spec = importlib.machinery.ModuleSpec(name, self, origin=paths.__file__, is_package=name in _PACKAGES)
        spec.has_location = True
        return spec

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        vars(module).update(paths.MODULES.get(name, {}), __getattr__=functools.partial(_refuse_attribute, name))
        if name in VERSIONS:
            vars(module)["__version__"] = VERSIONS[name]
            # The real packages import most of their modules, and programs reach those as attributes.
            for path in _PATHS:
                if path.startswith(f"{name}."):
                    importlib.import_module(path)

    def find_distributions(self, context: Any = None) -> list[importlib.metadata.Distribution]:
        """For checks of a version. Only by name, so that no list of what is installed claims the real package."""
        name = package_of(getattr(context, "name", None))
        return [_Distribution(name)] if name in VERSIONS else []


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, package: str) -> None:
        self.package = package

    def read_text(self, filename: str) -> Optional[str]:
        fields = f"Name: {self.package}\nVersion: {VERSIONS[self.package]}\nSummary: An alias of mamba3\n"
        return f"Metadata-Version: 2.1\n{fields}" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


def _refuse_attribute(module: str, name: str) -> NoReturn:
    reason = refusals.reason_for(f"{module}.{name}")
    if reason is None:
        raise AttributeError(f"module {module!r}, which mamba3 stands in for, has no attribute {name!r}")
    raise ImportError(reason, name=module)  # `from module import name` would swallow an AttributeError's message


_FINDER = Finder()
