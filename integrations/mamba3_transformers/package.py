"""The kernels' package: the one that pip installed, or else the Hub's."""

from importlib import import_module
from typing import Any


def _load() -> Any:
    try:
        package = import_module("mamba3")
    except ModuleNotFoundError as error:
        if error.name != "mamba3":
            raise
    else:
        if hasattr(package, "Mamba3LM"):  # any folder of that name, such as a clone, imports as an empty package
            return package
    return import_module("kernels").get_kernel("org/mamba3", version=1)


m3 = _load()
