"""Argument checks. They read only shapes, dtypes and devices, so they never synchronise and dynamo can trace them."""

import warnings
from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor, nn

from .internals import constant_when_compiled, has_hooks, is_plain_eager, is_transformed, transforms_are_active

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64)
MAX_D_STATE = 256
MAX_HEADDIM = 256
MAX_RANK = 8
_LINEAR_FORWARD = nn.Linear.forward

# The axes by name, such as "B, S, H, P", and their sizes.
Layout = tuple[str, tuple[int, ...]]


def parameter_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """The dtypes that can join arithmetic on inputs of `dtype` without being cast down."""
    return FLOAT_DTYPES if dtype == torch.float64 else FLOAT_DTYPES[:3]


def check_is_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")


def check_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        expected = " or ".join(dict.fromkeys(str(choice) for choice in allowed))
        raise TypeError(f"{name}: expected dtype {expected}, got {dtype}")


def check_tensor(name: str, value: Any, dtypes: Sequence[torch.dtype], device: torch.device, *layouts: Layout) -> None:
    """Raise unless `value` is a tensor on `device` with one of the dtypes and, if any are given, one of the layouts."""
    check_is_tensor(name, value)
    check_dtype(name, value.dtype, dtypes)
    if value.device != device:
        raise ValueError(f"{name}: expected device {device}, got {value.device}")
    shape = value.shape
    for _, sizes in layouts:
        if len(shape) == len(sizes) and shape == sizes:
            return
    if layouts:
        expected = " or ".join(f"({axes}) = {sizes}" for axes, sizes in layouts)
        raise ValueError(f"{name}: expected shape {expected}, got {tuple(shape)}")


def check_range(name: str, what: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise ValueError(f"{name}: expected {what} from {low} to {high}, got {value}")


def check_d_state(name: str, d_state: int) -> None:
    if d_state % 2 != 0 or not 2 <= d_state <= MAX_D_STATE:
        raise ValueError(f"{name}: expected an even state size N from 2 to {MAX_D_STATE}, got {d_state}")


def check_cu_seqlens(cu_seqlens: Any, batch: int, device: torch.device) -> None:
    check_tensor("cu_seqlens", cu_seqlens, INDEX_DTYPES, device)
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < 1:
        raise ValueError(f"cu_seqlens: expected shape (n + 1,), got {tuple(cu_seqlens.shape)}")
    if batch != 1:
        raise ValueError(f"cu_seqlens: expected packed inputs with a batch size B of 1, got {batch}")


def count_packed(cu_seqlens: Any, batch: int, device: torch.device) -> int:
    """The number of sequences, for ops that need at least one."""
    check_cu_seqlens(cu_seqlens, batch, device)
    if cu_seqlens.shape[0] < 2:
        raise ValueError("cu_seqlens: expected the bounds of at least one sequence, got one number")
    return cu_seqlens.shape[0] - 1


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which inputs of `dtype` are accumulated."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def check_axes(name: str, value: Tensor, *layouts: str) -> None:
    check_is_tensor(name, value)
    if value.dim() not in [layout.count(",") + 1 for layout in layouts]:
        expected = " or ".join([f"({layout})" for layout in layouts])
        raise ValueError(f"{name}: expected shape {expected}, got {tuple(value.shape)}")


def check_chunk_size(chunk_size: Optional[int]) -> None:
    if chunk_size is not None and (not isinstance(chunk_size, int) or chunk_size < 1):
        raise ValueError(f"chunk_size: expected a positive integer or None, got {chunk_size!r}")


def check_written(name: str, x: Tensor) -> None:
    """Raise unless each element has memory of its own, as it lacks after `expand` or `unfold`."""
    axes = [(stride, size) for stride, size in zip(x.stride(), x.shape) if size > 1]
    overlaps = any([stride == 0 for stride, _ in axes])  # noqa: C419
    if not torch.compiler.is_compiling():  # symbolic strides have no order
        reach = 0
        for stride, size in sorted(axes):
            overlaps, reach = overlaps or stride <= reach, reach + stride * (size - 1)
    if overlaps and x.numel() > 0:
        raise ValueError(
            f"{name}: expected memory of its own for each element, because it is written in place, got shape "
            f"{tuple(x.shape)} with strides {x.stride()}; after `expand`, call `clone`"
        )


def check_apart(name: str, written: Tensor, others: Sequence[Any]) -> None:
    """Raise if `written` lies among the elements of a tensor that the call uses meanwhile. A trace has no addresses."""
    if not is_plain_eager() or type(written) is not Tensor or written.is_meta or written.numel() == 0:
        return
    storage = written.untyped_storage().data_ptr()
    for other in others:
        if isinstance(other, Tensor) and other.untyped_storage().data_ptr() == storage and other.numel() > 0:
            (start, end), (other_start, other_end) = _byte_range(written), _byte_range(other)
            if start < other_end and other_start < end:
                raise ValueError(f"{name}: expected memory apart from that of the inputs and the state")


def _byte_range(x: Tensor) -> tuple[int, int]:
    reach = 1 + sum(stride * (size - 1) for stride, size in zip(x.stride(), x.shape))
    return x.data_ptr(), x.data_ptr() + reach * x.element_size()


def check_untransformed(function: str, *values: Any) -> None:
    """For calls that write in place or communicate, which no transform can follow."""
    if transforms_are_active() and any(isinstance(x, Tensor) and is_transformed(x) for x in values):
        raise RuntimeError(f"mamba3: {function} supports neither forward-mode differentiation nor torch.func")


def runs_only(module: Any, cls: Any, forward: Any) -> bool:
    """Whether calling the module runs `forward`, the original of its exact class `cls`, and nothing else."""
    is_original = type(module) is cls and cls.forward is forward and "forward" not in module.__dict__
    return is_original and not has_hooks(module)


def is_unmodified_linear(module: nn.Module) -> bool:
    """Whether calling the module does nothing but multiply by its weight and add its bias."""
    return runs_only(module, nn.Linear, _LINEAR_FORWARD) and type(module.weight) in (Tensor, nn.Parameter)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether calling the module does nothing but multiply by its weight."""
    return is_unmodified_linear(module) and module.bias is None


@constant_when_compiled
def warn(message: str) -> None:
    """A warning that does not break a compiled graph. There it is given once, by the trace."""
    warnings.warn(message, stacklevel=3)
