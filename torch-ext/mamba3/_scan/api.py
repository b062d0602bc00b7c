"""`forward`, `backward` and `prefill`: the scan over whole sequences."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Optional, Union

import torch
from torch import Tensor

from .._core.checks import check_apart, check_tensor, check_written
from .._core.internals import allow_in_exported_programs
from .._state import State
from .call import INPUT_COUNT, STATE_COUNT, PrefillTargets, check_prefill_indices, make_call
from .inputs import OPTIONAL_TENSORS, check_inputs, output_layout
from .paths import path_of
from .sizes import check_state


class Gradients(NamedTuple):
    """A gradient per input, with that input's shape and dtype. None for an input that was not given."""

    q: Tensor
    k: Tensor
    v: Tensor
    adt: Tensor
    dt: Tensor
    trap: Tensor
    q_bias: Optional[Tensor]
    k_bias: Optional[Tensor]
    angles: Optional[Tensor]
    mimo_v: Optional[Tensor]
    mimo_z: Optional[Tensor]
    mimo_o: Optional[Tensor]
    z: Optional[Tensor]
    D: Optional[Tensor]
    norm_weight: Optional[Tensor]
    initial_state: Optional[State]


allow_in_exported_programs(Gradients, "mamba3.Gradients")


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    adt: Tensor,
    dt: Tensor,
    trap: Tensor,
    *,
    q_bias: Optional[Tensor] = None,
    k_bias: Optional[Tensor] = None,
    angles: Optional[Tensor] = None,
    mimo_v: Optional[Tensor] = None,
    mimo_z: Optional[Tensor] = None,
    mimo_o: Optional[Tensor] = None,
    z: Optional[Tensor] = None,
    D: Optional[Tensor] = None,
    norm_weight: Optional[Tensor] = None,
    norm_eps: float = 1e-5,
    rotary: Optional[str] = None,
    squash_angles: bool = True,
    initial_state: Optional[Sequence[Tensor]] = None,
    return_state: bool = False,
    cu_seqlens: Optional[Tensor] = None,
    chunk_size: Optional[int] = None,
    path: Optional[str] = None,
    batch_invariant: bool = False,
) -> Union[Tensor, tuple[Tensor, State]]:
    """Run Mamba-3 over whole sequences. Differentiable in every floating-point tensor, the states included.

    Args:
        q, k: (B, S, G, N) for SISO or (B, S, R, G, N) for MIMO. Head h reads group h // (H / G).
        v: (B, S, H, P).
        adt, dt, trap: (B, H, S). The log decay (at most 0), the step size and the trapezoid's logit.
        q_bias, k_bias: (H, R, N), or (H, N) at rank 1. Added before the rotation.
        angles: (B, S, A) or (B, S, H, A), with A at most N / 2. The phase advances by pi tanh(angle) dt.
        mimo_v, mimo_z, mimo_o: (H, R, P). Up-projections of v and z, and down-projection of y.
        z: (B, S, H, P). The SiLU gate.
        D: (H,) or (H, P). The skip connection.
        norm_weight, norm_eps: (H, P) or (H * P,). An RMSNorm over P per head and rank, before the gate.
        rotary: "interleaved" turns pairs (2i, 2i + 1) and is SISO's default; "half" (i, i + N / 2), MIMO's.
        squash_angles: if false, the phase advances by angle * dt.
        initial_state: a `State` with a row per sequence.
        return_state: also return the `State` after each sequence's last token.
        cu_seqlens: (n + 1,) bounds of n sequences packed along S, with B = 1. Never read by the host.
        chunk_size: a hint that changes the result only by rounding.
        path: force "hopper", "portable" or "torch".
        batch_invariant: give a sequence's y and state the same bits alone, in any batch and anywhere in a pack.

    Returns:
        y, or (y, state). y has the dtype of v and is (B, S, H, P), or (B, S, R, H, P) for MIMO without `mimo_o`.
    """
    options = {
        "q_bias": q_bias,
        "k_bias": k_bias,
        "angles": angles,
        "mimo_v": mimo_v,
        "mimo_z": mimo_z,
        "mimo_o": mimo_o,
        "z": z,
        "D": D,
        "norm_weight": norm_weight,
        "norm_eps": norm_eps,
        "rotary": rotary,
        "squash_angles": squash_angles,
    }
    checked = check_inputs("forward", (q, k, v, adt, dt, trap), options, cu_seqlens)
    call = make_call("forward", *checked, cu_seqlens, initial_state, chunk_size, path, batch_invariant)
    y, state = path_of(call).forward(call, bool(return_state))
    return y if state is None else (y, state)


def backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    adt: Tensor,
    dt: Tensor,
    trap: Tensor,
    *,
    dstate: Optional[Sequence[Optional[Tensor]]] = None,
    initial_state: Optional[Sequence[Tensor]] = None,
    return_state: bool = False,
    cu_seqlens: Optional[Tensor] = None,
    chunk_size: Optional[int] = None,
    path: Optional[str] = None,
    batch_invariant: bool = False,
    **options: Any,
) -> Gradients:
    """Return the gradients of `forward` without autograd, so also under `no_grad` and `inference_mode`.

    `dy` is the gradient of y, and `dstate` that of the returned state, any part of which may be None. The other
    arguments are those of `forward`; `return_state` and `batch_invariant`, which concern only its results, are accepted
    so that one dictionary serves both calls.
    """
    checked = check_inputs("backward", (q, k, v, adt, dt, trap), options, cu_seqlens)
    call = make_call("backward", *checked, cu_seqlens, initial_state, chunk_size, path)
    check_tensor("dy", dy, (v.dtype,), v.device, output_layout(call.sizes, call.options.keep_ranks))
    dfinal = [None] * STATE_COUNT if dstate is None else check_state("dstate", dstate, call.sizes, may_lack_parts=True)

    given = [q, k, v, adt, dt, trap, *[options.get(name) for name in OPTIONAL_TENSORS], *(initial_state or ())]
    with torch.no_grad():
        gradients = path_of(call).backward(call, [x is not None for x in given], dy, dfinal)
    fields = [_shaped_like(gradient, tensor) for gradient, tensor in zip(gradients, given)]
    dinitial: Any = None if initial_state is None else State(*fields[INPUT_COUNT:])
    return Gradients(*[*fields[:INPUT_COUNT], dinitial])


def _shaped_like(gradient: Optional[Tensor], tensor: Optional[Tensor]) -> Any:
    if tensor is None:
        return None
    # An input can be given and yet unused, as mimo_z is without z.
    return tensor.new_zeros(tensor.shape) if gradient is None else gradient.reshape(tensor.shape).to(tensor.dtype)


def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    adt: Tensor,
    dt: Tensor,
    trap: Tensor,
    state: Sequence[Tensor],
    *,
    slots: Optional[Tensor] = None,
    has_state: Optional[Tensor] = None,
    out_slots: Optional[Tensor] = None,
    out: Optional[Tensor] = None,
    cu_seqlens: Optional[Tensor] = None,
    chunk_size: Optional[int] = None,
    path: Optional[str] = None,
    batch_invariant: bool = False,
    **options: Any,
) -> Tensor:
    """Run `forward` from `state`, advance it in place and return y. For inference: nothing is recorded for autograd.

    Args:
        state: a `State` with a row per sequence, or a pool of any size if `slots` is given.
        slots: (n,) the row of each sequence. A slot outside the pool is padding: zero output, nothing touched.
        has_state: (n,) booleans. Where false, the sequence starts from zero whatever its row holds.
        out_slots: (n,) the row that receives each final state. Outside the pool means nowhere. Defaults to `slots`.
        out: a tensor that receives y, apart from the inputs.
    """
    checked = check_inputs("prefill", (q, k, v, adt, dt, trap), options, cu_seqlens)
    call = make_call("prefill", *checked, cu_seqlens, state, chunk_size, path, batch_invariant)
    targets = PrefillTargets(slots, has_state, out_slots, out)
    check_prefill_indices(call, targets)
    if out is not None:
        check_tensor("out", out, (v.dtype,), v.device, output_layout(call.sizes, call.options.keep_ranks))
        check_written("out", out)
        check_apart("out", out, call.fields())
    with torch.no_grad():
        return path_of(call).prefill(call, targets)
