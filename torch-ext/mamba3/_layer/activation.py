"""Which activation of A a layer's weights were trained with. They do not show it, and the wrong one raises nothing."""

import functools
import sys
import warnings
from collections.abc import Mapping
from typing import Any, Optional

from torch import nn

from .._core.internals import constant_when_compiled
from .mixer import A_ACTIVATIONS

KEY = "A_activation"  # in a layer's attributes, in its metadata in a state dict, and in a model's `ssm_cfg`
DEFAULT = A_ACTIVATIONS[0]

_RELEASES = (
    "mamba-ssm 2.3.2.post1 from PyPI and flash-linear-attention use 'softplus'. The released checkpoints, and "
    "state-spaces/mamba since June 2026, use 'heavy_tail'. The wrong one gives wrong outputs without an error."
)


class RecordsActivation(nn.Module):
    """Carries the activation in the metadata of a state dict, where it adds no key."""

    A_activation = DEFAULT  # until the user, or a record that is loaded, gives the instance its own
    _loaded_activation: Optional[str] = None
    _has_unknown_origin = False

    def _is_activation_chosen(self) -> bool:
        return KEY in vars(self) and self.A_activation != self._loaded_activation

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if is_known(self) and hasattr(destination, "_metadata"):
            destination._metadata.setdefault(prefix[:-1], {})[KEY] = self.A_activation

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Mapping[str, Any], strict: bool, missing_keys: Any, *rest: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing_keys, *rest)
        if f"{prefix}dt_bias" not in state_dict and f"{prefix}in_proj.weight" not in state_dict:
            return  # such as an adapter's weights
        recorded, own = metadata.get(KEY), self.A_activation
        if self._is_activation_chosen():
            if recorded not in (None, own):
                message = f"these weights were saved with A_activation={recorded!r}, and the layer keeps its {own!r}"
                _warn_once_per_load(missing_keys, message)
        elif recorded is None:
            self._has_unknown_origin = True
            message = f"these weights do not record the activation of A, so {own!r} is used; set A_activation to choose"
            _warn_once_per_load(missing_keys, message)
        else:
            self.A_activation = self._loaded_activation = recorded
            self._has_unknown_origin = False
            if recorded == DEFAULT:  # so that setting it later counts as a choice
                del self.A_activation, self._loaded_activation


def is_known(layer: RecordsActivation) -> bool:
    """False if the activation is a guess about loaded weights, which saving must not turn into a record."""
    return not layer._has_unknown_origin or layer._is_activation_chosen()


def to_record(layer: RecordsActivation, metadata: Mapping[str, Any], configured: Any) -> str:
    """For saving weights that may be another layer's. As in loading, their record yields only to the user's choice."""
    if layer._is_activation_chosen():
        return layer.A_activation
    used = metadata.get(KEY, layer.A_activation)
    if isinstance(configured, str) and configured != used:
        warnings.warn(
            f"mamba3: saving A_activation={used!r}, which the weights use, and not the configuration's {configured!r}; "
            "to change it in a model that is built, set it on the layers",
            stacklevel=1,
        )
    return used


_last_load: Any = None


def _warn_once_per_load(missing_keys: list[str], message: str) -> None:
    """One call of `load_state_dict` hands the same list to all layers."""
    global _last_load
    if missing_keys is not _last_load:
        _last_load = missing_keys
        warnings.warn(f"mamba3: {message}. {_RELEASES}", stacklevel=1)  # from here, so that it is shown once


def warn_of_softplus_release(layer: nn.Module) -> None:
    """For a kernelized module. The releases have one version string, but the second attribute came with the change."""
    if not hasattr(layer, KEY) and not hasattr(layer, "fuse_pregate_headwise_norm"):
        _warn_when_traced(type(layer))


@constant_when_compiled
def _warn_when_traced(cls: type) -> None:
    # A plain function, because the compiler traces through a cache's wrapper.
    _warn_once_per_class(cls)


@functools.cache
def _warn_once_per_class(cls: type) -> None:
    # The attribute is five days younger than the activation.
    if not any(hasattr(sys.modules.get(base.__module__), "heavy_tail_activation") for base in cls.__mro__):
        warnings.warn(
            f"mamba3: this {cls.__name__} looks like the softplus release's, but kernelized it uses {DEFAULT!r}; set "
            f"A_activation on each such module to choose. {_RELEASES}",
            stacklevel=1,
        )
