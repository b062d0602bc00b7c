"""The three Mamba-3 decode functions of `mamba_ssm`, on the step kernel."""

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from .._core.checks import arithmetic_dtype, check_axes, check_is_tensor
from .._scan.decode import step


def beside(dtype: torch.dtype, *tensors: Optional[Tensor]) -> list[Any]:
    """As the scan takes them beside inputs of `dtype`: in that, or in float32."""
    return [x.float() if isinstance(x, Tensor) and x.dtype not in (dtype, torch.float32) else x for x in tensors]


def cast(dtype: torch.dtype, *tensors: Optional[Tensor]) -> list[Any]:
    return [x.to(dtype) if isinstance(x, Tensor) else x for x in tensors]


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    """For a part of a state that `step` would overwrite and the caller keeps."""
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _ranks_second(*parameters: Optional[Tensor]) -> list[Any]:
    """From (R, H, ...) to (H, R, ...)."""
    return [x.transpose(0, 1) if isinstance(x, Tensor) and x.dim() == 3 else x for x in parameters]


@torch.no_grad()
def mamba3_siso_step(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    Angles: Tensor,
    D: Optional[Tensor] = None,
    Z: Optional[Tensor] = None,
    Input_States: Optional[Sequence[Tensor]] = None,
) -> tuple[Tensor, list[Tensor]]:
    """One token of SISO. Returns y and the new [angle, ssm, k, v], and leaves `Input_States` as they are."""
    check_axes("Q", Q, "B, G, N")
    check_axes("V", V, "B, H, P")
    if not isinstance(Input_States, (tuple, list)) or [isinstance(x, Tensor) for x in Input_States] != [True] * 4:
        raise TypeError("Input_States: expected the four tensors (angle, ssm, k, v), which are zero at the start")
    state = [_copy(part, arithmetic_dtype(V.dtype)) for part in Input_States]
    q, k, z = cast(V.dtype, Q, K, Z)
    adt, dt, trap, q_bias, k_bias, angles, D = beside(V.dtype, ADT, DT, Trap, Q_bias, K_bias, Angles, D)
    y = step(q, k, V, adt, dt, trap, state, q_bias=q_bias, k_bias=k_bias, angles=angles, D=D, z=z)
    return y, [*state[:3], V]


@torch.no_grad()
def apply_rotary_qk_inference_fwd(
    q: Tensor,
    k: Tensor,
    angle_state: Tensor,
    angle_proj: Tensor,
    dt: Tensor,
    bias_q: Optional[Tensor] = None,
    bias_k: Optional[Tensor] = None,
    inplace: bool = False,
    conjugate: bool = False,
    rotate_pairwise: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Advance the phase by pi tanh(angle_proj) dt, add the biases to q and k, and turn them.

    Args:
        q, k: (B, R, H, N). The biases are (R, H, N).
        angle_state, angle_proj: (B, H, A).
        dt: (B, H).
        conjugate: turn the other way.
        rotate_pairwise: neighbours form the pairs, as in SISO, and not the two halves.

    Returns:
        q, k and the phase, which is right up to whole turns. With `inplace` they are the tensors that were given.
    """
    check_axes("q", q, "B, R, H, N")
    check_axes("angle_state", angle_state, "B, H, A")
    check_is_tensor("k", k)
    if k.shape != q.shape:
        raise ValueError(f"k: expected the shape of q, {tuple(q.shape)}, got {tuple(k.shape)}")
    (batch, _, nheads, d_state), real = q.shape, arithmetic_dtype(q.dtype)
    start, rates = (-angle_state, -angle_proj) if conjugate else (angle_state, angle_proj)
    # A step leaves its key, biased and turned, in the state. So each is the key of a step with one value, of zero.
    ssm, last_value = q.new_zeros(batch, nheads, 1, d_state, dtype=real), q.new_zeros(batch, nheads, 1, dtype=real)
    zero, rotary = q.new_zeros(batch, nheads, 1), "interleaved" if rotate_pairwise else "half"
    turned = []
    for vectors, given_bias in ((q, bias_q), (k.to(q.dtype), bias_k)):
        phase, key = _copy(start, real), vectors.new_zeros(vectors.shape)
        elapsed, angles, bias = beside(q.dtype, dt, rates, *_ranks_second(given_bias))
        tensors = vectors, vectors, zero, zero[..., 0], elapsed, zero[..., 0]
        step(*tensors, (phase, ssm, key, last_value), k_bias=bias, angles=angles, rotary=rotary)
        turned.append(key)
    phase = -phase if conjugate else phase
    if inplace:
        return q.copy_(turned[0]), k.copy_(turned[1]), angle_state.copy_(phase)
    return turned[0], turned[1].to(k.dtype), phase.to(angle_state.dtype)


@torch.no_grad()
def mamba3_step_fn(
    state: Tensor,
    Bstate: Tensor,
    Xstate: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    x: Tensor,
    dt: Tensor,
    trap: Tensor,
    xproj: Tensor,
    outproj: Optional[Tensor] = None,
    state_out: Optional[Tensor] = None,
    out: Optional[Tensor] = None,
    z: Optional[Tensor] = None,
    zproj: Optional[Tensor] = None,
    tile_D: int = 64,
    num_warps: int = 2,
) -> None:
    """One token, with keys B and queries C that have been turned. Writes `out`, and `state_out` or else `state`.

    Args:
        state: (B, H, P, N).
        Bstate, Xstate: the last token's B and x. The caller keeps them up to date.
        A, dt, trap: (B, H), after their activations.
        B, C: (B, R, H, N).
        xproj, outproj, zproj: (R, H, P).
        out: (B, H, P), or (B, R, H, P) without `outproj`.
        tile_D, num_warps: hints about a launch, which this kernel does not need.
    """
    for name, tensor, axes in (
        ("state", state, "B, H, P, N"),
        ("Bstate", Bstate, "B, R, H, N"),
        ("Xstate", Xstate, "B, H, P"),
        ("B", B, "B, R, H, N"),
        ("x", x, "B, H, P"),
        ("A", A, "B, H"),
        ("dt", dt, "B, H"),
        ("trap", trap, "B, H"),
    ):
        check_axes(name, tensor, axes)
    check_is_tensor("out", out)
    if state_out is not None and state_out.shape != state.shape:
        raise ValueError(f"state_out: expected the shape of state, {tuple(state.shape)}, got {tuple(state_out.shape)}")
    real = arithmetic_dtype(x.dtype)
    no_phase = x.new_empty(*x.shape[:2], 0, dtype=real)
    parts = no_phase, state if state_out is None else state_out.copy_(state), _copy(Bstate, real), _copy(Xstate, real)
    q, k, z = cast(x.dtype, C, B, z)
    dt, D, mimo_v, mimo_z, mimo_o = beside(x.dtype, dt, D, *_ranks_second(xproj, zproj, outproj))
    tensors = q, k, x, A.to(real) * dt, dt, trap.to(real).logit()
    step(*tensors, parts, out=out, D=D, z=z, mimo_v=mimo_v, mimo_z=mimo_z, mimo_o=mimo_o)
