"""A chain of linear layers and of our operators, as one node of autograd's graph.

Under autocast each `nn.Linear` leaves five nodes and a cast of its weight's gradient, and each operator a node in
Python. With few tokens the card would wait for the host to get through them. Here the links run past autograd, and the
products write float32 gradients directly.
"""

from collections.abc import Sequence
from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .checks import is_plain_linear
from .device import autocast_dtype, kernels_serve
from .internals import below_version_counting, direct_apply, is_plain_eager, sees_plain_calls
from .operators import FORMULAS

Gradients = list[Optional[Tensor]]


def product_dtype(x: Tensor) -> Optional[torch.dtype]:
    """That of the products in a chain from x, or None if there is to be none and the modules must be called."""
    if not (torch.is_grad_enabled() and sees_plain_calls(x) and kernels_serve(x) and x.dim() > 0 and x.numel() > 0):
        return None
    dtype = autocast_dtype(x.device) or x.dtype
    return dtype if x.dtype in (dtype, torch.float32) else None


def linear_weight(module: nn.Module, x: Tensor, dtype: torch.dtype) -> Optional[Tensor]:
    """The weight, if a link can stand in for the module. For a frozen one, autograd's own nodes keep less."""
    weight: Any = module.weight if is_plain_linear(module) else None
    if weight is None or not weight.requires_grad or weight.numel() == 0:
        return None
    return weight if weight.dtype == dtype or (weight.dtype == torch.float32 and autocast_dtype(x.device)) else None


class Chain:
    """Each link replaces `x`. A norm also replaces `stream`, the residual."""

    def __init__(self, x: Tensor, dtype: torch.dtype, stream: Optional[Tensor] = None) -> None:
        self.x, self.dtype, self.stream = x, dtype, stream
        self.inputs: list[Optional[Tensor]] = [x, stream]
        self.saved: list[Optional[Tensor]] = []
        self.links: list[tuple[Any, int, int]] = []  # each with where its inputs and its saved tensors begin

    def linear(self, weight: Tensor, padding: int = 0) -> None:
        """`padding` columns of zeros follow the product."""
        with below_version_counting():
            self.x = F.linear(*self._add_linear(weight, padding))

    def operate(
        self, operator: Any, arguments: tuple[Any, ...], parameters: Sequence[Optional[Tensor]], is_norm: bool = False
    ) -> None:
        """The leading tensors among the arguments are `x`, the parameters and, for a norm, `stream`."""
        with below_version_counting():
            result = operator(*arguments)
        save, differentiate = FORMULAS[operator]
        link = _Operator(differentiate, is_norm)
        save(link, arguments, result)
        self._add(link, parameters, vars(link).pop("saved_tensors"))
        self.x = result if isinstance(result, Tensor) else result[0]
        if is_norm:
            self.stream = result[1]

    def finish(self, weight: Tensor) -> tuple[Tensor, Optional[Tensor]]:
        """End with a linear layer, and hand autograd the whole. Returns that layer's output and the stream."""
        with below_version_counting():
            y, operand = self._add_linear(weight, 0)
            out = y.new_empty((*y.shape[:-1], operand.shape[0]))
        out, stream, _ = _record((self, out, y), *self.inputs)
        # This comes last, because a checkpoint stops its second forward as soon as all is saved.
        with below_version_counting():
            torch.mm(y.view(-1, y.shape[-1]), operand.t(), out=out.view(-1, out.shape[-1]))
        return out, stream

    def _add_linear(self, weight: Tensor, padding: int) -> tuple[Tensor, Tensor]:
        x, dtype, tokens = self.x, self.dtype, self.inputs[0].shape[:-1]  # type: ignore[union-attr]
        link = _Linear(x.shape, weight.shape[0], weight.dtype)
        x = x if x.shape[:-1] == tokens else x.view(*tokens, -1)
        operands = x if x.dtype == dtype else x.to(dtype), weight if weight.dtype == dtype else weight.to(dtype)
        operands = (operands[0], F.pad(operands[1], (0, 0, 0, padding))) if padding else operands
        self._add(link, (weight,), operands)
        return operands

    def _add(self, link: Any, inputs: Sequence[Optional[Tensor]], saved: Sequence[Optional[Tensor]]) -> None:
        self.links.append((link, len(self.inputs), len(self.saved)))
        self.inputs += inputs
        self.saved += saved


class _Linear:
    def __init__(self, shape: torch.Size, rows: int, dtype: torch.dtype) -> None:
        """The input's shape, and the rows and dtype of the weight as it was given."""
        self.shape, self.rows, self.dtype = shape, rows, dtype

    def weight_gradient(self, dout: Tensor, x: Tensor, is_plain: bool) -> Tensor:
        operands = dout.t(), x.reshape(-1, x.shape[-1])
        # A product that widens its result has no derivative, and few modes know it.
        dweight = torch.mm(*operands, self.dtype) if is_plain and self.dtype != x.dtype else torch.mm(*operands)
        return dweight if dweight.shape[0] == self.rows else dweight[: self.rows]


class _Operator:
    """Also what the operator's own formula takes for its `ctx`."""

    def __init__(self, differentiate: Any, is_norm: bool) -> None:
        self.differentiate, self.is_norm = differentiate, is_norm

    def save_for_backward(self, *tensors: Optional[Tensor]) -> None:
        self.saved_tensors = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Only the stream may lack a gradient, and the norm allows that."""

    def with_saved(self, tensors: Sequence[Optional[Tensor]]) -> "_Operator":
        """A copy, because the graph must not keep them."""
        ctx = object.__new__(_Operator)
        vars(ctx).update(vars(self), saved_tensors=tensors)
        return ctx


class ChainNode(torch.autograd.Function):
    """The last layer's input y is an output too, by which gradients stay in the graph under `create_graph`."""

    @staticmethod
    def forward(ctx: Any, work: tuple[Chain, Tensor, Tensor], *_: Optional[Tensor]) -> tuple[Any, ...]:
        chain, out, y = work
        ctx.links = chain.links
        ctx.save_for_backward(*chain.saved)
        ctx.set_materialize_grads(False)
        return out, chain.stream, y

    @staticmethod
    def backward(ctx: Any, *doutputs: Optional[Tensor]) -> tuple[Optional[Tensor], ...]:
        saved, needed = list(ctx.saved_tensors), ctx.needs_input_grad[1:]
        if torch.is_grad_enabled() or not is_plain_eager():
            return None, *_walk_back(ctx.links, saved, needed, *doutputs, is_plain=False)
        with below_version_counting():
            return None, *_walk_back(ctx.links, saved, needed, *doutputs, is_plain=True)


def _walk_back(
    links: Sequence[Any], saved: list[Any], needed: Sequence[bool], *doutputs: Any, is_plain: bool
) -> Gradients:
    (dx, dstream, dy), (y, last_weight) = doutputs, saved[-2:]
    dx = y.new_zeros(*y.shape[:-1], last_weight.shape[0]) if dx is None else dx
    gradients: Gradients = [None] * len(needed)
    if torch.is_grad_enabled():
        # What the operators saved is in no graph. This ties them to it, so that they refuse a second derivative.
        dy = torch.where(y.new_zeros((), dtype=torch.bool), y, 0 if dy is None else dy)
    end = len(needed)
    for link, start, first_saved in reversed(links):
        own = saved[first_saved:]
        del saved[first_saved:]
        if isinstance(link, _Linear):
            dx = dx.reshape(-1, own[1].shape[0])
            gradients[start] = link.weight_gradient(dx, own[0], is_plain)
            dx = torch.mm(dx, own[1]).view(link.shape) if first_saved > 0 or needed[0] else None
            if dy is not None:
                dx, dy = dx + dy.reshape(link.shape), None
        elif link.is_norm:
            wanted = True, *needed[start:end], first_saved > 0 or needed[1]
            dx, *gradients[start:end], dstream = link.differentiate(link.with_saved(own), (dx, dstream), wanted)
        else:
            dx, *gradients[start:end] = link.differentiate(link.with_saved(own), (dx,), (True, *needed[start:end]))
        end = start
    gradients[:2] = dx, dstream
    return gradients


_record = direct_apply(ChainNode)
