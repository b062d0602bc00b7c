"""How an operator meets autograd, forward mode, `torch.func` and the version counters of tensors.

`torch.library.register_autograd` would drop a tangent in silence, and its handling of lists costs 100 us a call.
"""

from collections.abc import Sequence
from typing import Any, Callable, Optional

import torch
from torch import Tensor

from .._ops import ops
from . import internals

# (ctx, the operator's arguments, its result)
Save = Callable[[Any, tuple[Any, ...], Any], None]
# (what records a call, the operator's arguments) to its result, for a formula that wants more of it than callers ask.
WhenRecorded = Callable[[Callable[..., Any], tuple[Any, ...]], Any]
# (ctx, a gradient per output, whether each tensor argument needs one) to the gradients of the leading tensor arguments.
# An absent optional tensor keeps its place among them, and a list takes a place per item.
Differentiate = Callable[[Any, Sequence[Any], Sequence[bool]], Sequence[Optional[Tensor]]]

_library = torch.library.Library(ops.plan.default.namespace, "IMPL")
FORMULAS: dict[Any, tuple[Save, Differentiate]] = {}  # by operator


def differentiable(
    name: str, operator: Any, save: Save, differentiate: Differentiate, when_recorded: Optional[WhenRecorded] = None
) -> Callable[..., Any]:
    """Register the formula, and return a function that calls the operator at the least cost.

    `name` is what users know it by, for refusals. `when_recorded` stands in for a call that autograd records.
    """
    schema = internals.schema_of(operator)
    FORMULAS[operator] = save, differentiate
    returns_list = isinstance(schema.returns[0].type, torch.ListType)
    defaults = tuple(argument.default_value for argument in schema.arguments)
    kinds = [argument.type for argument in schema.arguments]
    places = [(index, isinstance(kind, torch.ListType)) for index, kind in enumerate(kinds) if "Tensor" in str(kind)]

    def forward(ctx: Any, arguments: tuple[Any, ...], *tensors: Optional[Tensor]) -> Any:
        with internals.below_autograd():
            result = operator(*arguments)
            result = _whole(result) if isinstance(result, Tensor) else tuple(map(_whole, result))
            save(ctx, arguments, result)
        return result

    def backward(ctx: Any, *doutputs: Optional[Tensor]) -> tuple[Optional[Tensor], ...]:
        needed = ctx.needs_input_grad[1:]
        gradients = differentiate(ctx, doutputs, needed)
        return None, *gradients, *[None] * (len(needed) - len(gradients))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    apply = internals.direct_apply(type(schema.name.partition("::")[2], (torch.autograd.Function,), methods))

    def record(*arguments: Any) -> Any:
        arguments += defaults[len(arguments) :]  # the dispatcher leaves out those at the end that have their default
        tensors = [x for index, is_list in places for x in (arguments[index] if is_list else (arguments[index],))]
        is_recorded = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
        if internals.transforms_are_active():
            _check_transforms(name, tensors, is_recorded)
        if is_recorded:
            if when_recorded is not None:
                return when_recorded(lambda *changed: apply(changed, *tensors), arguments)
            result = apply(arguments, *tensors)
            return list(result) if returns_list else result
        with internals.below_autograd():
            return operator(*arguments)

    def call(*arguments: Any) -> Any:
        if not internals.is_plain_eager():
            return operator(*arguments)
        if torch.is_grad_enabled():
            return record(*arguments)
        with internals.below_autograd():
            return operator(*arguments)

    _library.impl(operator, record, "Autograd")
    torch.library.register_vmap(operator, lambda info, axes, *arguments: _map(operator, info, axes, arguments))
    return call


def _whole(x: Optional[Tensor]) -> Optional[Tensor]:
    """A channel-last result is allocated as a view, and autograd refuses `y += ...` on a Function's view."""
    return x.detach() if x is not None and internals.is_view(x) else x


def gradient(name: str, operator: Any) -> Callable[..., Any]:
    """`differentiable` for an operator that computes gradients, and has none itself."""
    schema = internals.schema_of(operator)

    def refuse(*_: Any) -> Any:
        raise _unsupported(name, "has no second derivative")

    def refuse_batches(*_: Any) -> Any:
        raise RuntimeError(f"mamba3: {name} supports neither is_grads_batched nor vectorize=True")

    if any(isinstance(x.type, torch.ListType) and "Tensor" in str(x.type) for x in schema.arguments):
        _library.impl(operator, refuse_batches, "Batched")  # autograd's own vmap, which loops over the others
    return differentiable(name, operator, lambda *_: None, refuse)


def in_place(operator: Any) -> Any:
    """Make the operator count as a write, so that autograd notices when it overwrites a saved tensor."""
    arguments = internals.schema_of(operator).arguments
    written = [index for index, x in enumerate(arguments) if x.alias_info is not None and x.alias_info.is_write]

    def count_writes(*call: Any) -> Any:
        # The dispatcher leaves out arguments at the end that have their default.
        internals.bump_versions([call[index] for index in written if index < len(call) and call[index] is not None])
        with internals.below_version_counting():
            return operator(*call)

    _library.impl(operator, count_writes, "ADInplaceOrView")
    return unrecorded(operator)


def unrecorded(operator: Any) -> Any:
    """Let the operator pass autograd by. If it writes a tensor, its caller bumps that tensor's version."""
    _library.impl(operator, torch.library.fallthrough_kernel, "Autograd")
    return operator


def _check_transforms(name: str, tensors: Sequence[Optional[Tensor]], is_recorded: bool) -> None:
    if any(x is not None and internals.has_tangent(x) for x in tensors):
        raise _unsupported(name, "has no forward-mode derivative")
    if is_recorded and internals.func_transforms_are_active():
        raise _unsupported(name, "cannot be differentiated by torch.func, only by torch.autograd")


def _unsupported(name: str, limit: str) -> RuntimeError:
    if name == "linear_cross_entropy":
        advice = "The cross_entropy of the logits has no such limit, and a model takes that with output_logits=True"
    else:
        advice = (
            'The reference functions have no such limit, nor has path="torch" of the Mamba-3 and Mamba-2 scans '
            "outside torch.compile"
        )
    return RuntimeError(f"mamba3: {name} {limit}. {advice}")


def _map(operator: Any, info: Any, axes: Sequence[Any], arguments: Sequence[Any]) -> tuple[Any, int]:
    """`vmap`, as a call per slice, since a parameter may be among what is mapped over."""

    def sliced(x: Any, axis: Any, index: int) -> Any:
        if isinstance(x, (list, tuple)):
            return [sliced(item, item_axis, index) for item, item_axis in zip(x, axis)]
        return x if axis is None else x.select(axis, index)

    results = [operator(*sliced(arguments, axes, index)) for index in range(info.batch_size)]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return type(results[0])(torch.stack(outputs) for outputs in zip(*results)), 0
