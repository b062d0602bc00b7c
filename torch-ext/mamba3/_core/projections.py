"""An operator between two linear layers, as one node of autograd's graph.

Under autocast each `nn.Linear` leaves five nodes, and a cast of its weight's gradient. With few tokens the card would
wait for the host to get through them. Here the products run past autograd, and write float32 gradients directly.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import internals
from .checks import is_plain_linear
from .device import autocast_dtype, kernels_serve
from .operators import FORMULAS


class Projections(NamedTuple):
    """The first product, which autograd has yet to hear of."""

    projected: Tensor
    given: tuple[Tensor, Tensor, Tensor]  # x and the two weights
    operands: tuple[Tensor, Tensor, Tensor]  # the same, in the dtype of the products


def begin(x: Tensor, first: nn.Module, second: nn.Module, padding: int = 0) -> Optional[Projections]:
    """`first(x)` and `padding` columns of zeros, or None if the two layers must be called as modules."""
    if not (torch.is_grad_enabled() and internals.sees_plain_calls(x) and kernels_serve(x) and x.numel() > 0):
        return None
    if not (is_plain_linear(first) and is_plain_linear(second)):
        return None
    w_in: Any = first.weight
    w_out: Any = second.weight
    cast_to = autocast_dtype(x.device)
    dtype, dtypes = (x.dtype, (x.dtype,)) if cast_to is None else (cast_to, (cast_to, torch.float32))
    # Autograd's own nodes keep less for a frozen weight.
    if not (w_in.requires_grad and w_out.requires_grad and {x.dtype, w_in.dtype, w_out.dtype}.issubset(dtypes)):
        return None
    if padding:
        w_in = F.pad(w_in, (0, 0, 0, padding))
    with internals.below_version_counting():
        operands = x if x.dtype == dtype else x.to(dtype), w_in.to(dtype), w_out.to(dtype)
        return Projections(F.linear(operands[0], operands[1]), (x, w_in, w_out), operands)


def finish(projections: Projections, operator: Any, arguments: tuple[Any, ...], tensors: Sequence[Tensor]) -> Tensor:
    """The second layer's output for `operator(*arguments)`, whose one result has the tokens of x in their order.

    `tensors` are the leading tensors among the arguments: the projection, or a view of it, and any parameters.
    """
    x, _, w_out = operands = projections.operands
    tokens = x.shape[:-1]
    with internals.below_version_counting():
        result = operator(*arguments)
        out = x.new_empty((*tokens, w_out.shape[0]))
    y = result if isinstance(result, Tensor) else result[0]
    out = _record((operator, arguments, result, operands, (out, y, tensors[0])), *projections.given, *tensors[1:])[0]
    # This comes last, because a checkpoint stops its second forward as soon as all is saved.
    with internals.below_version_counting():
        torch.mm(y.view(tokens.numel(), -1), w_out.t(), out=out.view(-1, w_out.shape[0]))
    return out


class _OperatorContext:
    """What the operator's own formula takes for its `ctx`."""

    saved_tensors: Sequence[Optional[Tensor]] = ()

    def save_for_backward(self, *tensors: Optional[Tensor]) -> None:
        self.saved_tensors = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """The gradient of its one result always exists."""


class BetweenProjections(torch.autograd.Function):
    """y and the projection are outputs too, so that under `create_graph` what is made of them stays in the graph."""

    @staticmethod
    def forward(ctx: Any, work: tuple[Any, ...], *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        operator, arguments, result, operands, outputs = work
        save, ctx.differentiate = FORMULAS[operator]
        ctx.inner = inner = _OperatorContext()
        save(inner, arguments, result)
        ctx.save_for_backward(*operands, outputs[1], *inner.saved_tensors)
        inner.saved_tensors, ctx.dtypes = (), (inputs[1].dtype, inputs[2].dtype)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *doutputs: Optional[Tensor]) -> tuple[Optional[Tensor], ...]:
        (dout, dy, _), inner, needed = doutputs, _OperatorContext(), ctx.needs_input_grad
        x, w_in, w_out, y, *saved = ctx.saved_tensors
        vars(inner).update(vars(ctx.inner), saved_tensors=saved)
        is_plain = not torch.is_grad_enabled() and internals.is_plain_eager()
        dw_out = None
        if dout is not None:
            dout = dout.reshape(-1, w_out.shape[0])
            through = torch.mm(dout, w_out).view(y.shape)
            dy = through if dy is None else dy + through
            dw_out = _weight_gradient(dout, y, ctx.dtypes[1] if is_plain else y.dtype)
        if dy is None:
            return (None,) * len(needed)
        dprojected, *dparameters = ctx.differentiate(inner, (dy,), (True, *needed[4:]))
        dprojected = dprojected.reshape(-1, w_in.shape[0])
        dx = torch.mm(dprojected, w_in).view(x.shape) if needed[1] else None
        dw_in = _weight_gradient(dprojected, x, ctx.dtypes[0] if is_plain else x.dtype)
        return None, dx, dw_in, dw_out, *dparameters


def _weight_gradient(doutput: Tensor, inputs: Tensor, dtype: torch.dtype) -> Tensor:
    rows = inputs.reshape(doutput.shape[0], -1)
    return torch.mm(doutput.t(), rows) if dtype == rows.dtype else torch.mm(doutput.t(), rows, dtype)


_record = internals.direct_apply(BetweenProjections)
