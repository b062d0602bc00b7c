"""A mixer's short convolution. An `nn.Conv1d` holds its weights, and its cache the last `d_conv` tokens."""

from typing import Any, Optional

import torch.nn.functional as F
from torch import Tensor, nn

from .._conv import causal_conv1d_fn, causal_conv1d_update
from .._conv.inputs import MAX_WIDTH
from .._conv.states import final_states
from .._core.checks import check_range
from .recurrent import Documents, store


def make_convolution(channels: int, d_conv: int, bias: bool, **factory: Any) -> nn.Conv1d:
    check_range("d_conv", "a width", d_conv, 1, MAX_WIDTH)
    return nn.Conv1d(channels, channels, d_conv, padding=d_conv - 1, groups=channels, bias=bias, **factory)


def filter_of(conv1d: Any) -> Tensor:
    """(C, W), with the two taps that the ops need at least."""
    weight = conv1d.weight.squeeze(1)
    return F.pad(weight, (1, 0)) if weight.shape[1] == 1 else weight


def convolve(
    conv1d: Any, x: Tensor, activation: Optional[str], documents: Documents, state: Optional[Tensor], is_continued: bool
) -> Tensor:
    """x is (B, S, C). A `state` gets the last tokens of each sequence."""
    x, weight, history, reached = x.mT, filter_of(conv1d), None, None
    if state is not None and is_continued:
        history = state.to(x.dtype)
        reached = history[:, :, 1 - weight.shape[1] :]
    options: dict[str, Any] = {"initial_states": reached, "activation": activation, **documents}
    y = causal_conv1d_fn(x, weight, conv1d.bias, **options)
    if state is not None:
        store("conv_state", state, final_states(x.detach(), history, state.shape[2], **documents))
    return y.mT


def convolve_token(conv1d: Any, x: Tensor, activation: Optional[str], state: Tensor) -> Tensor:
    return causal_conv1d_update(x, state, filter_of(conv1d), conv1d.bias, activation)
