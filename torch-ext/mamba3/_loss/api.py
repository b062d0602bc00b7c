"""`linear_cross_entropy`."""

import torch
from torch import Tensor

from .._core.checks import FLOAT_DTYPES, INDEX_DTYPES, check_is_tensor, check_range, check_tensor
from .operators import loss

MAX_VOCABULARY = 2**30  # the kernel counts columns in 32 bits


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Return the cross-entropy of the logits `hidden @ weight.T`, a slice of tokens at a time. Differentiable.

    Args:
        hidden: (..., D).
        weight: (V, D), of the same dtype. Under autocast, both are cast as `torch.nn.functional.linear` casts them.
        labels: (...) integers, not shifted. One that is neither a token nor `ignore_index` raises on the CPU. A card's
            labels are never read by the host, so there it makes the loss NaN.
        reduction: "mean" over the labels that count, which is 0 if none does; "sum"; or "none" for a loss per token.

    Returns:
        The loss in float32, or in float64 if the inputs are.
    """
    check_is_tensor("hidden", hidden)
    device = hidden.device
    check_tensor("hidden", hidden, FLOAT_DTYPES, device)
    is_cast = hidden.dtype != torch.float64 and _is_under_autocast(device)
    check_tensor("weight", weight, FLOAT_DTYPES[:3] if is_cast else (hidden.dtype,), device)
    if weight.dim() != 2 or hidden.dim() < 1 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"weight: expected shape (V, D) beside hidden of shape (..., D) = {tuple(hidden.shape)}, "
            f"got {tuple(weight.shape)}"
        )
    check_range("weight", "a vocabulary V", weight.shape[0], 1, MAX_VOCABULARY)
    check_tensor("labels", labels, INDEX_DTYPES, device, ("...", tuple(hidden.shape[:-1])))
    if not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index: expected an integer, got {ignore_index!r}")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction: expected 'mean', 'sum' or 'none', got {reduction!r}")

    dtype = torch.get_autocast_dtype(device.type) if is_cast else hidden.dtype
    is_summed = reduction != "none"
    # A trace must be the same with and without autograd.
    is_ahead = is_summed and torch.is_grad_enabled() and not torch.jit.is_tracing()
    tensors = hidden.reshape(labels.numel(), hidden.shape[-1]), weight, labels.reshape(-1).long()
    ahead = is_ahead and hidden.requires_grad, is_ahead and weight.requires_grad
    result = loss(*tensors, ignore_index, dtype, is_summed, *ahead)[0]
    if reduction == "mean":
        return result / (labels != ignore_index).sum().clamp_min(1)
    return result if is_summed else result.view(labels.shape)


def _is_under_autocast(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)
