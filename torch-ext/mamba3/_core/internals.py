"""Every private name of PyTorch that the package uses. A new release of torch can break only what is here."""

import contextlib
from collections.abc import Iterator
from typing import Any, Callable, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes, is_in_torch_dispatch_mode

Function = TypeVar("Function", bound=Callable[..., Any])

assert_on_device = torch._assert_async
below_autograd = torch._C._AutoDispatchBelowAutograd
below_version_counting = torch._C._AutoDispatchBelowADInplaceOrView
bump_versions = torch._C._increment_version
func_transforms_are_active = torch._C._are_functorch_transforms_active
_jit_is_tracing = torch._C._is_tracing


# The public forms of these two import the compiler, which takes as long as importing torch.
def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`: the compiler calls the function once, while it traces."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def is_plain_eager() -> bool:
    """Whether nothing traces, intercepts or transforms the operators that are called now."""
    return not (
        torch.compiler.is_compiling()
        or is_in_torch_dispatch_mode()
        or _jit_is_tracing()
        or forward_ad._current_level >= 0
        or func_transforms_are_active()
    )


def sees_plain_calls(x: Tensor) -> bool:
    """Whether nothing would notice if other torch functions gave the same result on x."""
    return is_plain_eager() and type(x) is Tensor and not (x.is_nested or torch._C._is_torch_function_mode_enabled())


def transforms_are_active() -> bool:
    """Whether eager code is inside forward-mode differentiation or a transform of `torch.func`."""
    return not torch.compiler.is_compiling() and (forward_ad._current_level >= 0 or func_transforms_are_active())


def is_view(x: Tensor) -> bool:
    return x._is_view()


def has_tangent(x: Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None


def is_transformed(x: Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(x) or has_tangent(x)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """For questions to the planner, which torch.export and torch.jit.trace would otherwise record."""
    tracer = torch._C._get_tracing_state()
    if tracer is not None:
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with _disable_current_modes():
            yield
    finally:
        if tracer is not None:
            torch._C._set_tracing_state(tracer)  # type: ignore[attr-defined]


def saved_tensor_hooks_work() -> bool:
    """Whether hooks may be set, and would see tensors with storage in a graph that autograd itself will run."""
    are_allowed = torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    return are_allowed and not (torch.compiler.is_compiling() or _jit_is_tracing() or transforms_are_active())


def current_saved_tensor_hooks() -> Any:
    """(pack, unpack), or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def version_of(x: Tensor) -> int:
    return x._version


def direct_apply(formula: Any) -> Callable[..., Any]:
    """`formula.apply` without its Python wrapper, whose work is all for torch.func."""
    return super(torch.autograd.Function, formula).apply


def schema_of(operator: Any) -> torch.FunctionSchema:
    return operator._schema


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs a hook, its own or one that is registered for all modules."""
    everywhere = nn.modules.module
    return bool(
        len(module._forward_pre_hooks)
        or len(module._forward_hooks)
        or len(module._backward_pre_hooks)
        or len(module._backward_hooks)
        or len(everywhere._global_forward_pre_hooks)
        or len(everywhere._global_forward_hooks)
        or len(everywhere._global_backward_pre_hooks)
        or len(everywhere._global_backward_hooks)
    )


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    """What `CUDAGraph.capture_end` may leave undone when it raises."""
    with contextlib.suppress(RuntimeError):  # it was done
        torch._C._cuda_endAllocateToPool(device.index, pool)


def allow_in_exported_programs(named_tuple: type, name: str) -> None:
    """`torch.export.save` stores the type of an input or output by a registered name."""
    _pytree._register_namedtuple(named_tuple, serialized_type_name=name)


_MODULE_TABLES = frozenset(name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set)))


def contents_of(module: nn.Module) -> tuple[list[tuple[str, Any]], dict[str, Any], dict[str, Any]]:
    """A module's own plain attributes, parameters and children. The last two are its live dictionaries."""
    return [item for item in vars(module).items() if item[0] not in _MODULE_TABLES], module._parameters, module._modules


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def flash_attention_packed(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, longest: int, causal: bool, scale: Any
) -> Tensor:
    """Over (T, heads, D). The arguments of `torch.nn.attention.varlen` change from release to release."""
    bounds = cu_seqlens, cu_seqlens, longest, longest
    return torch.ops.aten._flash_attention_forward(q, k, v, *bounds, 0.0, causal, False, scale=scale)[0]
