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
from .plan import checkpoint_room
from .sizes import Sizes, zero_state

# As `checkpoint_bytes`, which ends a forward operator's arguments. A fake could not tell how many those are.
AS_PLANNED = -1
_UNTRACED_TYPES = (Tensor, torch.nn.Parameter)

# From a forward operator's arguments: the sizes, cu_seqlens, the path, and the shape of y.
Describe = Callable[..., tuple[Sizes, Optional[Tensor], str, Sequence[int]]]


class KernelPath:
    def __init__(
        self,
        forward: Any,
        backward: Any,
        prefill: Any,
        step: Any,
        describe: Describe,
        settings: Callable[[Call], tuple[Any, ...]],
        step_settings: Callable[[Call], tuple[Any, ...]],
    ) -> None:
        """Four operators, and what follows `present` in the first three and `tensors` in the last."""
        self._describe = describe
        self._forward = differentiable("the scan's kernel", forward, _save, self._differentiate, self._with_checkpoints)
        self._backward = gradient("the scan's kernel", backward)
        self._prefill, self._step = in_place(prefill), in_place(step)
        self._settings, self._step_settings = settings, step_settings
        # The three operators over whole sequences share the arguments before `return_state`.
        self._shared = [argument.name for argument in schema_of(forward).arguments].index("return_state")
        torch.library.register_fake(forward, self._fake_forward)
        torch.library.register_fake(backward, self._fake_backward)
        torch.library.register_fake(prefill, self._fake_prefill)

    def forward(self, call: Call, return_state: bool) -> tuple[Tensor, Optional[State]]:
        y, *state = self._forward(*pack(call.fields()), *self._settings(call), return_state, call.batch_invariant)
        return y, State(*state) if return_state else None

    def backward(
        self, call: Call, wanted: Sequence[bool], dy: Tensor, dstate: Sequence[Optional[Tensor]]
    ) -> list[Optional[Tensor]]:
        gradients = self._backward(*pack(call.fields()), *self._settings(call), mask_of(wanted), dy, *dstate)
        return spread(gradients, mask_of(wanted), len(wanted))

    def prefill(self, call: Call, targets: PrefillTargets) -> Tensor:
        assert call.state is not None
        y = self._prefill(*pack(call.inputs), *self._settings(call), *call.state, *targets, call.batch_invariant)
        return y if targets.y is None else targets.y

    def step(self, call: Call, given: list[Tensor], targets: Targets) -> None:
        self._step(given, *self._step_settings(call), *targets.arguments())

    def _with_checkpoints(self, record: Callable[..., Sequence[Tensor]], arguments: tuple[Any, ...]) -> list[Tensor]:
        if arguments[-1] != 0:  # from a traced graph, which takes them as an output
            return list(record(*arguments))
        room = AS_PLANNED
        if type(arguments[0][0]) not in _UNTRACED_TYPES:
            sizes, cu_seqlens, path, _ = self._describe(*arguments[: self._shared])
            room = checkpoint_room(sizes, cu_seqlens is not None, path)
        return list(record(*arguments[:-1], room)[: 1 + STATE_COUNT * arguments[self._shared]])

    def _differentiate(self, ctx: Any, doutputs: Sequence[Any], needed: Sequence[bool]) -> list[Optional[Tensor]]:
        saved, count = ctx.saved_tensors, ctx.count
        tensors, rest, needed = list(saved[:count]), iter(saved[count:]), needed[:count]
        settings = [next(rest) if setting is Tensor else setting for setting in ctx.settings]
        dy, *dstate = doutputs[: 1 + ctx.state_count]
        dy = tensors[0].new_zeros(ctx.y_shape) if dy is None else dy
        wanted = mask_of(spread(needed, ctx.present, ctx.present.bit_length()))
        dstate = dstate or [None] * STATE_COUNT
        gradients = self._backward(tensors, ctx.present, *settings, wanted, dy, *dstate, next(rest, None))
        return spread(gradients, mask_of(needed), count)

    # The dispatcher hands a fake none of the arguments at the end that have their default.
    def _fake_forward(self, *call: Any) -> list[Tensor]:
        sizes, _, _, y_shape = self._describe(*call[: self._shared])
        like, return_state, checkpoint_bytes = call[0][0], call[self._shared], sum(call[self._shared + 2 :])
        outputs = [like.new_empty(y_shape), *(zero_state(sizes) if return_state else ())]
        return [*outputs, like.new_empty(checkpoint_bytes, dtype=torch.uint8)] if checkpoint_bytes > 0 else outputs

    def _fake_prefill(self, *call: Any) -> Tensor:
        y = PrefillTargets(*call[self._shared + STATE_COUNT :][: len(PrefillTargets._fields)]).y
        return self._fake_forward(*call[: self._shared], False)[0] if y is None else y.new_empty(0)

    def _fake_backward(self, *call: Any) -> list[Tensor]:
        tensors, present, wanted = call[0], call[1], call[self._shared]
        fields = spread(tensors, present, present.bit_length())
        return [field.new_empty(field.shape) for index, field in enumerate(fields) if wanted >> index & 1]


def _save(ctx: Any, arguments: tuple[Any, ...], outputs: Sequence[Tensor]) -> None:
    tensors, ctx.present, *settings, return_state, _, _ = arguments
    ctx.state_count = STATE_COUNT * return_state
    indices, checkpoints = (
        [setting for setting in settings if isinstance(setting, Tensor)],
        outputs[1 + ctx.state_count :],
    )
    ctx.save_for_backward(*tensors, *indices, *checkpoints)
    ctx.settings = [Tensor if isinstance(setting, Tensor) else setting for setting in settings]
    ctx.count, ctx.y_shape = len(tensors), outputs[0].shape
    ctx.set_materialize_grads(False)


def _describe(
    tensors: list[Tensor], present: int, cu_seqlens: Optional[Tensor], path: str, tf32: bool, *options: Any
) -> Any:
    sizes = sizes_of(unpack(tensors, present)[0], cu_seqlens)
    return sizes, cu_seqlens, path, output_layout(sizes, Options(*options).keep_ranks)[1]


SCAN_KERNELS = KernelPath(
    ops.scan_forward.default,
    ops.scan_backward.default,
    ops.scan_prefill.default,
    ops.portable_step.default,
    describe=_describe,
    settings=lambda call: (call.cu_seqlens, call.path, call.tf32, *call.options),
    step_settings=lambda call: (pack(call.inputs)[1], *call.options),
)


torch.library.register_fake(add_op_namespace_prefix("portable_step"), lambda *call: None)
