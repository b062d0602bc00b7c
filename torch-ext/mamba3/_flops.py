"""What `torch.utils.flop_counter.FlopCounterMode` counts for the operators, which it cannot see into.

A scan counts as its recurrence, the same on every path and for every tile: a multiply-add to put each rank of a token
into each element of the state, and one to read it out. A backward counts as two forwards, as a matrix product's does.
"""

from typing import Any, Callable

from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ._layer.kernel_path import B_BIAS_INDEX
from ._ops import ops

_PER_ELEMENT = 4


def _scan(tensors: list[Tensor], *_: Any) -> int:
    q, v = tensors[0], tensors[2]
    return _PER_ELEMENT * v.numel() * q.shape[-1] * (q.shape[-3] if q.dim() > v.dim() else 1)


def _layer(tensors: list[Tensor], headdim: int) -> int:
    projected = tensors[0]
    return _PER_ELEMENT * (projected.numel() // projected.shape[-1]) * tensors[B_BIAS_INDEX].numel() * headdim


def _selective(u: Tensor, delta: Tensor, A: Tensor, *_: Any) -> int:
    return _PER_ELEMENT * u.numel() * A.shape[-1]


def _head(hidden: Tensor, weight: Tensor, *rest: Any) -> int:
    """One product for the logits, and one for each gradient that is wanted."""
    return 2 * hidden.shape[0] * weight.numel() * (1 + rest[-2] + rest[-1])


def _register(count: Callable[..., int], *operators: Any, times: int = 1) -> None:
    register_flop_formula(list(operators), get_raw=True)(lambda *call, out_val: times * count(*call))


_register(_scan, ops.scan_forward, ops.scan_prefill, ops.portable_step, ops.torch_forward)
_register(_scan, ops.scan_backward, times=2)
_register(lambda *call: _scan(call[2]), ops.torch_backward, times=2)
_register(lambda *call: _layer(call[0], call[6]), ops.layer_forward, ops.layer_prefill)
_register(lambda *call: _layer(call[0], call[6]), ops.layer_backward, times=2)
_register(lambda *call: _layer(call[0], call[1]), ops.layer_step)
_register(_selective, ops.selective_forward, ops.torch_selective_forward)
_register(_selective, ops.selective_backward, ops.torch_selective_backward, times=2)
_register(lambda state, *call: _selective(*call), ops.selective_update, ops.torch_selective_update)
_register(_head, ops.linear_cross_entropy, ops.linear_cross_entropy_backward)
