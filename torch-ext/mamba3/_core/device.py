"""What a device is, and whether the kernels serve it."""

import functools
import warnings
from contextlib import nullcontext
from typing import Any, NamedTuple, Optional, Union

import torch
from torch import Tensor

from .._ops import ops
from .internals import constant_when_compiled, untraced

Device = Union[torch.device, str, int, None]

_CPU_ONLY_WARNING = (
    "this build of mamba3 has no CUDA kernels for this torch, so CUDA tensors take the slow PyTorch path. Load it with "
    "kernels.get_kernel, or reinstall it with an nvcc on PATH whose major version is that of torch.version.cuda."
)


class Card(NamedTuple):
    major: int
    minor: int
    sm_count: int


_NO_CARD = Card(0, 0, 0)


def card_of(device: Device) -> Card:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be a torch.device, its name or a CUDA index, got {device!r}") from None
    if device.type != "cuda":
        return _NO_CARD
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {device} is not present; to ask about an absent card, give capability=(major, minor)")
    if not ops.has_cuda_kernels():
        warnings.warn(_CPU_ONLY_WARNING, RuntimeWarning, stacklevel=1)  # from here, so that it is shown once
        return _NO_CARD
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.major, properties.minor, properties.multi_processor_count)


def kernels_serve(x: Tensor) -> bool:
    """For ops with one kernel and one PyTorch twin. Cheap enough for every call, and a constant under torch.compile."""
    return x.dtype != torch.float64 and _has_kernels(x.device)


@constant_when_compiled
def _has_kernels(device: torch.device) -> bool:
    # A plain function, because the compiler traces through a cache's wrapper.
    return _cached_answer(device)


@functools.cache
def _cached_answer(device: torch.device) -> bool:
    with untraced():
        return card_of(device).major >= 8


def kernel_parameters(dtype: torch.dtype, weight: Tensor, bias: Optional[Tensor]) -> tuple[Tensor, Optional[Tensor]]:
    """As kernels on inputs of `dtype` read them: both of that dtype, or else both float32."""
    if weight.dtype == dtype and (bias is None or bias.dtype == dtype):
        return weight, bias
    return weight.float(), None if bias is None else bias.float()


@constant_when_compiled  # compiled code is guarded on the switch
def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def autocast_dtype(device: torch.device) -> Optional[torch.dtype]:
    kind = device.type
    is_enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_enabled else None


def without_autocast(device: torch.device) -> Any:
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()
