"""The `hopper` and `portable` paths, of the scan and of the layer around it.

Their operators begin alike, with (tensors, present, *settings). What follows is the same for both.
"""

from collections.abc import Sequence
from typing import Any, Callable, Optional

import torch
from torch import Tensor

from .._core.internals import schema_of
from .._core.operators import differentiable, gradient, in_place
from .._ops import add_op_namespace_prefix, ops
from .._state import State
from .call import STATE_COUNT, Call, PrefillTargets, Targets, mask_of, pack, spread, unpack
from .inputs import Options, output_layout, sizes_of
from .sizes import zero_state


class KernelPath:
    def __init__(
        self,
        forward: Any,
        backward: Any,
        prefill: Any,
        step: Any,
        settings: Callable[[Call], tuple[Any, ...]],
        step_settings: Callable[[Call], tuple[Any, ...]],
    ) -> None:
        """Four operators, and what follows `present` in the first three and `tensors` in the last."""
        self._forward = differentiable("the scan's kernel", forward, _save, self._differentiate)
        self._backward = gradient("the scan's kernel", backward)
        self._prefill, self._step = in_place(prefill), in_place(step)
        self._settings, self._step_settings = settings, step_settings

    def forward(self, call: Call, return_state: bool) -> tuple[Tensor, Optional[State]]:
        y, *state = self._forward(*pack(call.fields()), *self._settings(call), return_state)
        return y, State(*state) if return_state else None

    def backward(
        self, call: Call, wanted: Sequence[bool], dy: Tensor, dstate: Sequence[Optional[Tensor]]
    ) -> list[Optional[Tensor]]:
        gradients = self._backward(*pack(call.fields()), *self._settings(call), mask_of(wanted), dy, *dstate)
        return spread(gradients, mask_of(wanted), len(wanted))

    def prefill(self, call: Call, targets: PrefillTargets) -> Tensor:
        assert call.state is not None
        y = self._prefill(*pack(call.inputs), *self._settings(call), *call.state, *targets)
        return y if targets.y is None else targets.y

    def step(self, call: Call, given: list[Tensor], targets: Targets) -> None:
        self._step(given, *self._step_settings(call), *targets.arguments())

    def _differentiate(self, ctx: Any, doutputs: Sequence[Any], needed: Sequence[bool]) -> list[Optional[Tensor]]:
        saved, count = ctx.saved_tensors, ctx.count
        tensors, indices, needed = list(saved[:count]), iter(saved[count:]), needed[:count]
        settings = [next(indices) if setting is Tensor else setting for setting in ctx.settings]
        dy, *dstate = doutputs
        dy = tensors[0].new_zeros(ctx.y_shape) if dy is None else dy
        wanted = mask_of(spread(needed, ctx.present, ctx.present.bit_length()))
        gradients = self._backward(tensors, ctx.present, *settings, wanted, dy, *(dstate or [None] * STATE_COUNT))
        return spread(gradients, mask_of(needed), count)


def _save(ctx: Any, arguments: tuple[Any, ...], outputs: list[Tensor]) -> None:
    tensors, ctx.present, *settings, _ = arguments
    ctx.save_for_backward(*tensors, *[setting for setting in settings if isinstance(setting, Tensor)])
    ctx.settings = [Tensor if isinstance(setting, Tensor) else setting for setting in settings]
    ctx.count, ctx.y_shape = len(tensors), outputs[0].shape
    ctx.set_materialize_grads(False)


def fake_outputs(tensors: list[Tensor], present: int, cu_seqlens: Optional[Tensor], options: Options) -> list[Tensor]:
    """y and the four parts of the state, as every forward operator lays them out."""
    sizes = sizes_of(unpack(tensors, present)[0], cu_seqlens)
    return [tensors[0].new_empty(output_layout(sizes, options.keep_ranks)[1]), *zero_state(sizes)]


def fake_prefill(forward: Any, forward_fake: Callable[..., list[Tensor]]) -> Callable[..., Tensor]:
    """A prefill operator begins as its forward does, less `return_state`."""
    shared = len(schema_of(forward.default).arguments) - 1

    def fake(*call: Any) -> Tensor:
        y = PrefillTargets(*call[shared + STATE_COUNT :]).y
        return forward_fake(*call[:shared], False)[0] if y is None else y.new_empty(0)

    return fake


def fake_gradients(tensors: list[Tensor], present: int, *rest: Any) -> list[Tensor]:
    wanted, fields = rest[-2 - STATE_COUNT], spread(tensors, present, present.bit_length())
    return [field.new_empty(field.shape) for index, field in enumerate(fields) if wanted >> index & 1]


SCAN_KERNELS = KernelPath(
    ops.scan_forward.default,
    ops.scan_backward.default,
    ops.scan_prefill.default,
    ops.portable_step.default,
    settings=lambda call: (call.cu_seqlens, call.path, call.tf32, *call.options),
    step_settings=lambda call: (pack(call.inputs)[1], *call.options),
)


@torch.library.register_fake(add_op_namespace_prefix("scan_forward"))
def _forward_fake(tensors: list[Tensor], present: int, cu_seqlens: Optional[Tensor], *rest: Any) -> list[Tensor]:
    _, _, *options, return_state = rest
    outputs = fake_outputs(tensors, present, cu_seqlens, Options(*options))
    return outputs if return_state else outputs[:1]


torch.library.register_fake(add_op_namespace_prefix("scan_prefill"), fake_prefill(ops.scan_forward, _forward_fake))
torch.library.register_fake(add_op_namespace_prefix("scan_backward"), fake_gradients)
torch.library.register_fake(add_op_namespace_prefix("portable_step"), lambda *call: None)
