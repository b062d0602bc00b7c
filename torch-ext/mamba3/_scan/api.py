"""`forward` and `backward` over whole sequences."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Optional, Union

from torch import Tensor

from .._core.checks import check_chunk_size, check_tensor
from .._state import State
from . import kernel_path, torch_path
from .call import (
    Inputs,
    Options,
    count_angles,
    count_sequences,
    output_layout,
    prepare_inputs,
    prepare_state,
    prepare_state_parts,
)
from .plan import choose_path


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


def path_for(op: str, inputs: Inputs, path: Optional[str]) -> str:
    return choose_path(
        op,
        headdim=inputs.v.shape[3],
        d_state=inputs.q.shape[4],
        num_angles=count_angles(inputs),
        mimo_rank=inputs.q.shape[2],
        dtype=inputs.v.dtype,
        device=inputs.v.device,
        path=path,
    )


def run_forward(
    path: str,
    inputs: Inputs,
    options: Options,
    initial_state: Optional[State],
    cu_seqlens: Optional[Tensor],
    return_state: bool,
    chunk_size: Optional[int],
) -> tuple[Tensor, Optional[State]]:
    if path != "torch":
        return kernel_path.forward(path, inputs, options, initial_state, cu_seqlens, return_state)
    return torch_path.forward(inputs, options, initial_state, cu_seqlens, return_state, chunk_size=chunk_size)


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

    Returns:
        y, or (y, state). y has the dtype of v and is (B, S, H, P), or (B, S, R, H, P) for MIMO without `mimo_o`.
    """
    inputs, options = prepare_inputs(
        q,
        k,
        v,
        adt,
        dt,
        trap,
        q_bias=q_bias,
        k_bias=k_bias,
        angles=angles,
        mimo_v=mimo_v,
        mimo_z=mimo_z,
        mimo_o=mimo_o,
        z=z,
        D=D,
        norm_weight=norm_weight,
        norm_eps=norm_eps,
        rotary=rotary,
        squash_angles=squash_angles,
    )
    check_chunk_size(chunk_size)
    sequences = count_sequences(inputs, cu_seqlens)
    initial = None if initial_state is None else prepare_state("initial_state", initial_state, inputs, sequences)
    path = path_for("forward", inputs, path)
    y, state = run_forward(path, inputs, options, initial, cu_seqlens, bool(return_state), chunk_size)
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
    **options: Any,
) -> Gradients:
    """Return the gradients of `forward` without autograd, so also under `no_grad` and `inference_mode`.

    `dy` is the gradient of y, and `dstate` that of the returned state, any part of which may be None. The other
    arguments are those of `forward`; `return_state` is accepted so that one dictionary serves both calls.
    """
    inputs, settings = prepare_inputs(q, k, v, adt, dt, trap, **options)
    check_chunk_size(chunk_size)
    check_tensor("dy", dy, (v.dtype,), v.device, output_layout(inputs, settings))
    sequences = count_sequences(inputs, cu_seqlens)
    initial = None if initial_state is None else prepare_state("initial_state", initial_state, inputs, sequences)
    dfinal = None if dstate is None else prepare_state_parts("dstate", dstate, inputs, sequences, allow_absent=True)

    path = path_for("backward", inputs, path)
    run = torch_path.backward if path == "torch" else functools.partial(kernel_path.backward, path)
    dinputs, dinitial = run(dy, dfinal, inputs, settings, initial, cu_seqlens)
    given = [q, k, v, adt, dt, trap, *[options.get(name) for name in Inputs._fields[6:]]]
    fields = [_shaped_like(gradient, tensor) for gradient, tensor in zip(dinputs, given)]
    if initial_state is None or dinitial is None:
        fields.append(None)
    else:
        fields.append(State(*[_shaped_like(gradient, part) for gradient, part in zip(dinitial, initial_state)]))
    return Gradients(*fields)


def _shaped_like(gradient: Optional[Tensor], tensor: Optional[Tensor]) -> Any:
    if tensor is None:
        return None
    # An input can be given and yet unused, as mimo_z is without z.
    return tensor.new_zeros(tensor.shape) if gradient is None else gradient.reshape(tensor.shape).to(tensor.dtype)
