"""The scan in plain PyTorch. Like the kernels, it keeps the state between tiles only, and recomputes the rest.

Inside, tokens come first and channels are split into G groups of K: a tile's states are (T, batch, G, K, N).
"""

from typing import Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import arithmetic_dtype
from .inputs import ScanInputs
from .torch_documents import Documents

TILE = 64


def count_groups(inputs: ScanInputs) -> int:
    return inputs.B.shape[1] if inputs.B.dim() == 4 else inputs.C.shape[1] if inputs.C.dim() == 4 else 1


def empty_in_layout_of(x: Tensor) -> Tensor:
    """A dense (batch, dim, L) tensor, channel-last if `x` is."""
    if x.stride(1) == 1 and x.stride(2) != 1:
        return x.new_empty(x.shape[0], x.shape[2], x.shape[1]).transpose(1, 2)
    return x.new_empty(x.shape)


def empty_gradients(inputs: ScanInputs) -> list[Tensor]:
    """One for each input that is present."""
    return [
        empty_in_layout_of(x) if name in ("u", "delta", "z") else x.new_empty(x.shape)
        for name, x in zip(ScanInputs._fields, inputs)
        if x is not None
    ]


def empty_checkpoints(inputs: ScanInputs, keep: bool) -> Tensor:
    """Flat, since an axis of tiles would make torch.compile treat one tile as a special case."""
    batch, dim, length = inputs.u.shape
    tiles = (length + TILE - 1) // TILE if keep else 0
    return inputs.u.new_empty(tiles * batch * dim * inputs.A.shape[1], dtype=arithmetic_dtype(inputs.u.dtype))


class _Scan:
    def __init__(
        self, inputs: ScanInputs, softplus: bool, seq_idx: Optional[Tensor], cu_seqlens: Optional[Tensor]
    ) -> None:
        self.has_documents = seq_idx is not None or cu_seqlens is not None
        self.documents, self.initial = Documents(inputs.u, seq_idx, cu_seqlens), inputs.initial_state
        self.real, groups = arithmetic_dtype(inputs.u.dtype), count_groups(inputs)
        batch, dim, length = inputs.u.shape
        self.channels = (groups, dim // groups)
        self.state_shape = (batch, *self.channels, inputs.A.shape[1])
        self.tiles = [slice(start, start + TILE) for start in range(0, length, TILE)]
        self.u, self.argument = self.wide(inputs.u), self.wide(inputs.delta)
        if inputs.delta_bias is not None:
            self.argument = self.argument + self.parameter(inputs.delta_bias)
        self.dt = F.softplus(self.argument, threshold=40) if softplus else self.argument
        self.A = self.parameter(inputs.A).clamp_min(torch.finfo(self.real).min)
        self.B, self.C = [
            self.parameter(x).expand(length, 1, -1, -1, -1)
            if x.dim() == 2
            else self.documents.inside(x.to(self.real).permute(3, 0, 1, 2).contiguous().unsqueeze(3))
            for x in (inputs.B, inputs.C)
        ]

    def wide(self, x: Tensor) -> Tensor:
        return (
            self.documents.inside(x.permute(2, 0, 1).to(self.real))
            .contiguous()
            .unflatten(2, self.channels)
            .unsqueeze(-1)
        )

    def parameter(self, x: Tensor) -> Tensor:
        return (x[:, None] if x.dim() == 1 else x).to(self.real).unflatten(0, self.channels)

    def state(self, x: Optional[Tensor]) -> Tensor:
        """What passes one end of the rows. The states of packed sequences enter between tokens instead."""
        if x is None or self.documents.is_packed:
            return self.u.new_zeros(self.state_shape)
        return x.to(self.real).reshape(self.state_shape)

    def run(self, tile: slice, state: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The decay at each token of a tile, the state after it, and the state before it."""
        decays, states = (self.dt[tile] * self.A).exp_(), self.dt[tile] * self.u[tile] * self.B[tile]
        documents, befores = self.documents, []
        fresh = documents.at_tokens(self.initial, tile, documents.opens, states) if documents.is_packed else None
        for t, (decay, following) in enumerate(zip(decays, states)):
            if self.has_documents:
                state = torch.where(documents.starts[tile.start + t], 0.0 if fresh is None else fresh[t], state)
            befores.append(state)
            state = following.addcmul_(decay, state)
        return decays, states, befores


def _channels_first(x: Tensor) -> Tensor:
    return x.flatten(2).permute(1, 2, 0)


def forward(
    inputs: ScanInputs,
    softplus: bool,
    keep_checkpoints: bool,
    seq_idx: Optional[Tensor] = None,
    cu_seqlens: Optional[Tensor] = None,
) -> tuple[Tensor, Tensor, Tensor]:
    scan, checkpoints = _Scan(inputs, softplus, seq_idx, cu_seqlens), empty_checkpoints(inputs, keep_checkpoints)
    y, state, documents = torch.empty_like(scan.u), scan.state(inputs.initial_state), scan.documents
    rows = documents.rows_from(inputs.initial_state, state) if documents.is_packed else None
    for index, tile in enumerate(scan.tiles):
        if keep_checkpoints:
            checkpoints.view(len(scan.tiles), *scan.state_shape)[index] = state
        _, states, _ = scan.run(tile, state)
        if rows is not None:
            documents.to_rows(rows, tile, documents.closes, states)
        y[tile], state = (states * scan.C[tile]).sum(-1, keepdim=True), states[-1]
    if inputs.D is not None:
        y += scan.parameter(inputs.D) * scan.u
    if inputs.z is not None:
        y *= F.silu(scan.wide(inputs.z))
    last = (state if rows is None else rows[:-1]).flatten(1, 2).clone(memory_format=torch.contiguous_format)
    return empty_in_layout_of(inputs.u).copy_(_channels_first(y)), last, checkpoints


def backward(
    inputs: ScanInputs,
    softplus: bool,
    checkpoints: Tensor,
    dout: Tensor,
    dlast: Optional[Tensor],
    seq_idx: Optional[Tensor] = None,
    cu_seqlens: Optional[Tensor] = None,
) -> list[Tensor]:
    scan = _Scan(inputs, softplus, seq_idx, cu_seqlens)
    dout, z = scan.wide(dout), None if inputs.z is None else scan.wide(inputs.z)
    dy = dout if z is None else dout * F.silu(z)
    y, ddt, ddrive = [torch.empty_like(scan.u) for _ in range(3)]
    dA, dB, dC = [x.new_zeros(x.shape, dtype=scan.real) for x in (inputs.A, inputs.B, inputs.C)]

    def collect(total: Tensor, tile: slice, terms: Tensor) -> None:
        if total.dim() == 2:
            total += terms.sum((0, 1)).flatten(0, 1)
        else:
            total[..., tile] = terms.sum(3).permute(1, 2, 3, 0)

    dstate, documents = scan.state(dlast), scan.documents
    rows = documents.rows_from(dlast, dstate) if documents.is_packed else None
    for index, tile in reversed(list(enumerate(scan.tiles))):
        entering = checkpoints.view(len(scan.tiles), *scan.state_shape)[index]
        decays, states, befores = scan.run(tile, entering)
        dstates = dy[tile] * scan.C[tile]
        if rows is not None:
            dstates += documents.at_tokens(dlast, tile, documents.closes, dstates)
        for t in reversed(range(len(dstates))):
            dstate = decays[t] * dstates[t].add_(dstate)
            if scan.has_documents:
                dstate.masked_fill_(documents.starts[tile.start + t], 0)
        dbefores = dstates * decays
        if rows is not None:
            documents.to_rows(rows, tile, documents.opens, dbefores)
        dexponent = dbefores * torch.stack(befores)
        y[tile] = (states * scan.C[tile]).sum(-1, keepdim=True)
        ddt[tile] = (dexponent * scan.A).sum(-1, keepdim=True)
        ddrive[tile] = (dstates * scan.B[tile]).sum(-1, keepdim=True)
        collect(dA, tile, dexponent * scan.dt[tile])
        collect(dB, tile, dstates * (scan.dt[tile] * scan.u[tile]))
        collect(dC, tile, states * dy[tile])

    du, ddelta = ddrive * scan.dt, ddt + ddrive * scan.u
    if softplus:
        ddelta *= scan.argument.sigmoid()
    if inputs.D is not None:
        du += scan.parameter(inputs.D) * dy
        y += scan.parameter(inputs.D) * scan.u
    gradients = [_channels_first(du), _channels_first(ddelta), dA, dB, dC]
    if inputs.D is not None:
        gradients.append((dy * scan.u).sum((0, 1)).flatten())
    if z is not None:
        gradients.append(_channels_first(dout * y * z.sigmoid() * (1 + z * (-z).sigmoid())))
    if inputs.delta_bias is not None:
        gradients.append(ddelta.sum((0, 1)).flatten())
    if inputs.initial_state is not None:
        gradients.append((dstate if rows is None else rows[:-1]).flatten(1, 2))
    return [result.copy_(gradient) for result, gradient in zip(empty_gradients(inputs), gradients)]
