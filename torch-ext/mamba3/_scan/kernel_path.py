"""The `hopper` and `portable` paths: what PyTorch needs to know about their operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._state import State
from .call import Inputs, Options, output_layout
from .packing import INPUT_COUNT, STATE_COUNT, fake_outputs, mask_of, pack, spread, unpack


class Route(NamedTuple):
    """Which kernels run."""

    path: str
    tf32: bool  # float32 operands may be rounded to TF32


def route_for(path: str, dtype: torch.dtype) -> Route:
    return Route(path, dtype == torch.float32 and _allows_tf32())


@torch.compiler.assume_constant_result  # compiled code is guarded on the switch
def _allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def forward(
    path: str,
    inputs: Inputs,
    options: Options,
    initial_state: Optional[State],
    cu_seqlens: Optional[Tensor],
    return_state: bool,
) -> tuple[Tensor, Optional[State]]:
    tensors, present = pack(inputs, initial_state)
    rest = (present, cu_seqlens, *route_for(path, inputs.v.dtype), *options, return_state)
    if torch.compiler.is_compiling():
        y, *state = ops.scan_forward(tensors, *rest)
    else:
        y, *state = _EagerForward.apply(rest, *tensors)
    return y, State(*state) if return_state else None


def prefill(
    path: str,
    inputs: Inputs,
    options: Options,
    pool: State,
    slots: Optional[Tensor],
    has_state: Optional[Tensor],
    cu_seqlens: Optional[Tensor],
) -> Tensor:
    return ops.scan_prefill(
        *pack(inputs, None), cu_seqlens, *route_for(path, inputs.v.dtype), *options, *pool, slots, has_state
    )


def backward(
    path: str,
    dy: Tensor,
    dstate: Optional[Sequence[Optional[Tensor]]],
    inputs: Inputs,
    options: Options,
    initial_state: Optional[State],
    cu_seqlens: Optional[Tensor],
) -> tuple[Inputs, Optional[State]]:
    tensors, present = pack(inputs, initial_state)
    with torch.no_grad():
        gradients = ops.scan_backward(
            tensors,
            present,
            cu_seqlens,
            *route_for(path, inputs.v.dtype),
            *options,
            present,
            dy,
            *(dstate or [None] * STATE_COUNT),
        )
    return unpack(gradients, present)


@torch.library.register_fake(add_op_namespace_prefix("scan_forward"))
def _forward_fake(tensors: list[Tensor], present: int, cu_seqlens: Optional[Tensor], *settings: Any) -> list[Tensor]:
    _, _, *options, return_state = settings
    outputs = fake_outputs(tensors, present, cu_seqlens, Options(*options))
    return outputs if return_state else outputs[:1]


@torch.library.register_fake(add_op_namespace_prefix("scan_backward"))
def _backward_fake(tensors: list[Tensor], present: int, cu_seqlens: Optional[Tensor], *rest: Any) -> list[Tensor]:
    wanted = rest[len(Route._fields) + len(Options._fields)]
    fields = spread(tensors, present, INPUT_COUNT + STATE_COUNT)
    return [field.new_empty(field.shape) for index, field in enumerate(fields) if wanted >> index & 1]


@torch.library.register_fake(add_op_namespace_prefix("scan_prefill"))
def _prefill_fake(tensors: list[Tensor], present: int, cu_seqlens: Optional[Tensor], *rest: Any) -> Tensor:
    options = Options(*rest[len(Route._fields) :][: len(Options._fields)])
    return fake_outputs(tensors, present, cu_seqlens, options)[0]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    tensors, ctx.present, cu_seqlens, path, tf32, *options, _ = inputs
    ctx.route, ctx.options = Route(path, tf32), Options(*options)
    ctx.save_for_backward(cu_seqlens, *tensors)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, doutputs: Sequence[Optional[Tensor]], needed: Sequence[bool]) -> list[Optional[Tensor]]:
    cu_seqlens, *tensors = ctx.saved_tensors
    dy, *dstate = doutputs
    if dy is None:
        inputs, _ = unpack(tensors, ctx.present)
        dy = inputs.v.new_zeros(output_layout(inputs, ctx.options)[1])
    wanted = mask_of(spread(needed, ctx.present, INPUT_COUNT + STATE_COUNT))
    gradients = ops.scan_backward(
        tensors, ctx.present, cu_seqlens, *ctx.route, *ctx.options, wanted, dy, *(dstate or [None] * STATE_COUNT)
    )
    return spread(gradients, mask_of(needed), len(needed))


def _differentiate(ctx: Any, doutputs: list[Optional[Tensor]]) -> tuple[Any, ...]:
    return _gradients(ctx, doutputs, ctx.needs_input_grad[0]), None, None, *[None] * len(ctx.route + ctx.options), None


class _EagerForward(torch.autograd.Function):
    """The formula that is registered below, without its wrapper for lists of tensors, which costs 100 us a call."""

    @staticmethod
    def forward(ctx: Any, rest: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        _save_inputs(ctx, (tensors, *rest), None)
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(ops.scan_forward.default(tensors, *rest))

    @staticmethod
    def backward(ctx: Any, *doutputs: Optional[Tensor]) -> tuple[Optional[Tensor], ...]:
        return None, *_gradients(ctx, doutputs, ctx.needs_input_grad[1:])


def refuse_second_derivative(ctx: Any, *dgradients: Any) -> None:
    raise RuntimeError('mamba3: the CUDA kernels have no second derivative; path="torch" has one')


torch.library.register_autograd(add_op_namespace_prefix("scan_forward"), _differentiate, setup_context=_save_inputs)
torch.library.register_autograd(add_op_namespace_prefix("scan_backward"), refuse_second_derivative)
