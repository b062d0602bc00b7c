"""The loss and its gradients, from three matrix products for each slice of tokens."""

from typing import NamedTuple, Optional

import torch
from torch import Tensor

from .._core.checks import arithmetic_dtype
from .._core.device import kernels_serve
from .._core.operators import in_place
from .._ops import add_op_namespace_prefix, ops

# The logits of one slice. Each slice reads and writes the weight's whole gradient, so small ones would be slow.
SLICE_BYTES = 2**30
_PYTORCH_COPIES = 8  # without the kernel, the softmax takes about this many times the slice's memory
_ALIGNMENT = 8  # elements, for cuBLAS and for the kernel
# The probabilities in a large vocabulary are below float16's range, so their gradients are stored scaled.
_FLOAT16_SCALE = 2.0**14

_kernel_rows = in_place(ops.cross_entropy_rows.default)
torch.library.register_fake(add_op_namespace_prefix("cross_entropy_rows"), lambda *call: None)


class Results(NamedTuple):
    """In the dtype of the arithmetic. A gradient that was not wanted is empty."""

    losses: Tensor
    dhidden: Tensor
    dweight: Tensor


def empty_results(hidden: Tensor, weight: Tensor, wants_dhidden: bool, wants_dweight: bool) -> Results:
    shapes = hidden.shape[:1], hidden.shape if wants_dhidden else (0,), weight.shape if wants_dweight else (0,)
    return Results(*[hidden.new_empty(shape, dtype=arithmetic_dtype(hidden.dtype)) for shape in shapes])


def sweep(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    dlosses: Optional[Tensor],
    ignore_index: int,
    dtype: torch.dtype,
    wants_dhidden: bool,
    wants_dweight: bool,
) -> Results:
    """`dlosses` is at most 1 in size, and is 1 for every token if absent. The products take operands of `dtype`."""
    losses, dhidden, dweight = results = empty_results(hidden, weight, wants_dhidden, wants_dweight)
    tokens, vocabulary = hidden.shape[0], weight.shape[0]
    if tokens == 0:
        dweight.zero_()
        return results
    hidden, weight = hidden.to(dtype), weight.to(dtype)
    on_kernels, scale = kernels_serve(hidden), _FLOAT16_SCALE if dtype == torch.float16 else 1.0
    scales = None
    if wants_dhidden or wants_dweight:
        scales = losses.new_full((tokens,), scale) if dlosses is None else dlosses * scale

    pitch = _round_up(vocabulary, _ALIGNMENT)
    slices = -(-tokens * pitch * dtype.itemsize * (1 if on_kernels else _PYTORCH_COPIES) // SLICE_BYTES)
    length = min(tokens, _round_up(-(-tokens // slices), _ALIGNMENT))
    buffer = hidden.new_empty(length, pitch)
    for start in range(0, tokens, length):
        span = slice(start, start + length)
        logits = torch.mm(hidden[span], weight.T, out=buffer[: min(length, tokens - start), :vocabulary])
        rows = _kernel_rows if on_kernels else _torch_rows
        rows(logits, labels[span], None if scales is None else scales[span], losses[span], ignore_index)
        if wants_dhidden:
            _add_product(dhidden[span], logits, weight, 1 / scale, is_first=True)
        if wants_dweight:
            _add_product(dweight, logits.T, hidden[span], 1 / scale, is_first=start == 0)
    return results


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _add_product(total: Tensor, left: Tensor, right: Tensor, factor: float, is_first: bool) -> None:
    """Nothing is rounded to 16 bits on the way, so neither the number of slices nor a loss scale changes the result."""
    kept = 0 if is_first else 1
    if left.dtype != total.dtype and kernels_serve(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=kept, alpha=factor, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=kept, alpha=factor)


def _torch_rows(logits: Tensor, labels: Tensor, scales: Optional[Tensor], losses: Tensor, ignore_index: int) -> None:
    is_counted, is_token = labels != ignore_index, (labels >= 0) & (labels < logits.shape[1])
    if labels.device.type == "cpu" and len(wrong := labels[is_counted & ~is_token]) > 0:
        raise ValueError(f"labels: expected {ignore_index} or tokens from 0 to {logits.shape[1] - 1}, got {wrong[0]}")
    is_valid, otherwise = is_counted & is_token, torch.where(is_counted, torch.nan, 0)
    columns, log_chances = torch.where(is_valid, labels, 0).unsqueeze(1), logits.log_softmax(1, dtype=losses.dtype)
    chosen = log_chances.gather(1, columns)
    losses.copy_(torch.where(is_valid, -chosen.squeeze(1), otherwise))
    if scales is not None:
        dlogits = log_chances.exp_().scatter_(1, columns, chosen.expm1()).mul_(scales.unsqueeze(1))
        logits.copy_(torch.where(is_valid.unsqueeze(1), dlogits, otherwise.unsqueeze(1)))
