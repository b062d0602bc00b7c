"""The smaller functions of `mamba_ssm` and `causal_conv1d`."""

import functools
import inspect
import os
from typing import Any, Callable, Optional

import torch
from torch import Tensor

from .. import _combined
from .._conv.states import final_states
from .._core.checks import check_axes, check_cu_seqlens
from .._core.device import Device
from .._mamba2 import mamba_chunk_scan_combined
from .._model import files
from .._model.sources import Folder, open_source
from .._model.weights import metadata_of, with_metadata

custom_fwd = functools.partial(torch.amp.custom_fwd, device_type="cuda")
custom_bwd = functools.partial(torch.amp.custom_bwd, device_type="cuda")

_deterministic_mode: Optional[bool] = None


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """The last `state_len` tokens of each sequence in x, (tokens, C), as (n, C, state_len), padded left with zeros."""
    check_axes("x", x, "tokens, C")
    check_cu_seqlens(cu_seqlens, 1, x.device)
    if state_len < 0:
        raise ValueError(f"state_len: expected at least 0, got {state_len}")
    return final_states(x.detach().T[None], None, state_len, None, cu_seqlens)


def _with_default(function: Callable[..., Any], name: str, value: Any) -> Callable[..., Any]:
    parameters = dict(inspect.signature(function).parameters)
    parameters[name], position = parameters[name].replace(default=value), list(parameters).index(name)

    @functools.wraps(function)
    def changed(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **(kwargs if len(args) > position else {name: value, **kwargs}))

    vars(changed).update(__signature__=inspect.Signature(list(parameters.values())))
    changed.__module__ = __name__  # where pickle looks for it
    return changed


# A program that only just fits with the official default must fit here.
mamba_inner_fn = _with_default(_combined.mamba_inner_fn, "checkpoint_lvl", 1)


def mamba_chunk_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: Optional[int],
    D: Optional[Tensor] = None,
    z: Optional[Tensor] = None,
    dt_bias: Optional[Tensor] = None,
    dt_softplus: bool = False,
) -> Tensor:
    """`mamba_chunk_scan_combined` without states."""
    return mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, D, z, dt_bias, dt_softplus=dt_softplus)


def set_deterministic_mode(value: Optional[bool]) -> None:
    """Set what `use_deterministic_mode` answers. The kernels here give the same bits on every run either way."""
    global _deterministic_mode
    _deterministic_mode = value


def use_deterministic_mode() -> bool:
    """What was set, or else what the variable MAMBA_DETERMINISTIC says, or else torch's own switch."""
    if _deterministic_mode is not None:
        return _deterministic_mode
    variable = os.environ.get("MAMBA_DETERMINISTIC")
    return variable.startswith("1") if variable else torch.are_deterministic_algorithms_enabled()


def load_config_hf(model_name: Folder) -> dict[str, Any]:
    """The `config.json` of a folder or a Hub id, as it is."""
    return files.read_settings(open_source(model_name, None))


def load_state_dict_hf(
    model_name: Folder, device: Device = None, dtype: Optional[torch.dtype] = None
) -> dict[str, Tensor]:
    """The weights of a folder or a Hub id, by default on the CPU and in the dtypes that they are stored in."""
    stored, _ = files.read_weights(open_source(model_name, None))
    # Copied, because they may be mapped from a file that the program will overwrite. Tied weights stay tied.
    copies: dict[Any, Tensor] = {}
    weights = {}
    for name, x in stored.items():
        key = x.data_ptr(), x.dtype, x.shape, x.stride()
        if key not in copies:
            copies[key] = x.to(device, dtype if x.is_floating_point() else None, copy=True)
        weights[name] = copies[key]
    return with_metadata(weights, metadata_of(stored))
