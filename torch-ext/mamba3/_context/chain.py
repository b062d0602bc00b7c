"""How the slices of one sequence hand their states on, given only a summary of each.

A slice scanned from the zero state ends in `own`. Entered with a state (angle, ssm, k, v), it would end in

    angle + own.angle,    exp(log_decay) (ssm + late v k') + turn(own.ssm, angle),    turn(own.k, angle),    own.v
"""

from typing import NamedTuple, Optional

import torch
from torch import Tensor

from .._scan.chunked import rotate
from .._scan.chunks import scan_chunks
from .._scan.inputs import Inputs
from .._scan.phase import wrap_phase
from .._state import State


class Summary(NamedTuple):
    """One slice's, or several along a new leading axis. All parts have the dtype of the arithmetic."""

    angle: Tensor
    ssm: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor  # (B, H): the sum of adt
    late: Tensor  # (B, H): the weight with which the token before the slice enters the state again
    has_tokens: Tensor  # (): 0 or 1


def summarise(inputs: Inputs, own: State) -> Summary:
    real = own.ssm.dtype
    # A sum over the first token serves an empty slice too.
    late = ((-inputs.trap[:, :, :1].to(real)).sigmoid() * inputs.dt[:, :, :1]).sum(2)
    has_tokens = own.ssm.new_full((), inputs.v.shape[1] > 0)
    return Summary(own.angle, own.ssm, own.k.to(real), own.v.to(real), inputs.adt.sum(2, dtype=real), late, has_tokens)


def leaving_states(slices: Summary, mimo_v: Optional[Tensor], interleaved: bool) -> State:
    """The state after each of consecutive slices. The first one's own state is taken as its true one."""
    real, order = slices.ssm.dtype, torch.arange(slices.ssm.shape[0], device=slices.ssm.device)
    phase = slices.angle.double().cumsum(0)
    turn = phase - slices.angle
    cos, sin = turn.cos().to(real), turn.sin().to(real)
    ssm = rotate(slices.ssm, cos.unsqueeze(3), sin.unsqueeze(3), interleaved)
    k = rotate(slices.k, cos.unsqueeze(2), sin.unsqueeze(2), interleaved)

    last_with_tokens = torch.where(slices.has_tokens > 0, order, 0).cummax(0).values
    k, v = k[last_with_tokens], slices.v[last_with_tokens]
    values = v[:-1].unsqueeze(3).expand(-1, -1, -1, k.shape[2], -1)
    values = values if mimo_v is None else values * mimo_v
    # Not a matrix product, which autocast or TF32 would round.
    previous_token = (values.unsqueeze(5) * k[:-1].transpose(2, 3).unsqueeze(4)).sum(3)
    log_decay = slices.log_decay[..., None, None]
    added = ssm[1:] + log_decay[1:].exp() * slices.late[1:, :, :, None, None] * previous_token
    return State(wrap_phase(phase, real), scan_chunks(torch.cat([ssm[:1], added]), log_decay, order > 0), k, v)
