"""Which heads of a layer one of several ranks holds, and which part of each parameter goes with them.

z, x, dt, A and trap belong to heads and are split. B and C belong to groups, and a rank holds those that its heads
read. Every rank holds the angles and the weights of the norms of B and C.
"""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, nn

from .mixer import projection_widths

INPUT_WEIGHT, OUTPUT_WEIGHT = "in_proj.weight", "out_proj.weight"
_PER_HEAD = ("dt_bias", "B_bias", "C_bias", "D", "mimo_x", "mimo_z", "mimo_o")
_PER_CHANNEL = {"norm.weight": 0, OUTPUT_WEIGHT: 1}  # and the axis of the channels
_ON_EVERY_RANK = ("B_norm.weight", "C_norm.weight")
PARAMETERS = (INPUT_WEIGHT, *_PER_HEAD, *_ON_EVERY_RANK, *_PER_CHANNEL)


@dataclasses.dataclass(frozen=True)
class HeadShard:
    rank: int
    size: int
    # Of the whole layer.
    nheads: int
    headdim: int
    mimo_rank: int
    ngroups: int
    d_state: int
    num_angles: int

    @classmethod
    def of(cls, layer: Any, rank: int, size: int) -> "HeadShard":
        if layer.nheads % size != 0:
            raise ValueError(f"expected a number of ranks that divides the layer's {layer.nheads} heads, got {size}")
        sizes = layer.nheads, layer.headdim, layer.mimo_rank, layer.num_bc_heads, layer.d_state, layer.num_rope_angles
        return cls(rank, size, *sizes)

    def all_ranks(self) -> list["HeadShard"]:
        return [dataclasses.replace(self, rank=rank) for rank in range(self.size)]

    @property
    def heads(self) -> range:
        count = self.nheads // self.size
        return range(self.rank * count, (self.rank + 1) * count)

    @property
    def groups(self) -> list[int]:
        """The whole layer's group behind each of this rank's. Those have equal numbers of heads, so one may repeat."""
        per_group = self.nheads // self.ngroups
        return [head // per_group for head in self.heads[:: math.gcd(len(self.heads), per_group)]]

    @property
    def widths(self) -> list[int]:
        return self._widths(len(self.heads), len(self.groups))

    def _widths(self, nheads: int, ngroups: int) -> list[int]:
        return projection_widths(nheads, self.headdim, self.mimo_rank, ngroups, self.d_state, self.num_angles)

    def whole_length(self, name: str) -> int:
        """Along the axis that is split."""
        if name == INPUT_WEIGHT:
            return sum(self._widths(self.nheads, self.ngroups))
        return self.nheads * (self.headdim if name in _PER_CHANNEL else 1)

    @staticmethod
    def is_split(name: str) -> bool:
        if name not in PARAMETERS:
            raise ValueError(f"name: expected one of {', '.join(PARAMETERS)}, got {name!r}")
        return name not in _ON_EVERY_RANK

    def indices(self, name: str) -> tuple[int, Tensor]:
        """The axis along which a parameter is split, and this rank's indices on it."""
        every = torch.arange(self.whole_length(name), device="cpu")
        if name != INPUT_WEIGHT:
            return _PER_CHANNEL.get(name, 0), self._of_heads(every)
        z, x, B, C, *scalars, angles = every.split(self._widths(self.nheads, self.ngroups))
        keys = [rows.view(self.mimo_rank, self.ngroups, -1)[:, self.groups].flatten() for rows in (B, C)]
        return 0, torch.cat([self._of_heads(z), self._of_heads(x), *keys, *map(self._of_heads, scalars), angles])

    def _of_heads(self, indices: Tensor) -> Tensor:
        return indices.view(self.size, -1)[self.rank]

    def take(self, name: str, whole: Tensor) -> Tensor:
        if not self.is_split(name):
            return whole
        axis, indices = self.indices(name)
        if whole.dim() <= axis or whole.shape[axis] != self.whole_length(name):
            length = self.whole_length(name)
            raise ValueError(f"{name}: expected the whole layer's {length} on axis {axis}, got {tuple(whole.shape)}")
        return whole.index_select(axis, indices.to(whole.device))

    def join(self, name: str, parts: list[Tensor]) -> Tensor:
        """The whole parameter, from each rank's part in the order of the ranks."""
        if not self.is_split(name):
            return parts[0]
        axis, shape = self.indices(name)[0], list(parts[0].shape)
        shape[axis] = self.whole_length(name)
        whole = parts[0].new_empty(shape)
        for shard, part in zip(self.all_ranks(), parts):
            whole.index_copy_(axis, shard.indices(name)[1].to(part.device), part)
        return whole

    def cut(self, layer: Any) -> None:
        """Leave a whole layer with only this rank's heads."""
        for name, whole in list(layer.named_parameters()):
            if self.is_split(name):
                part = nn.Parameter(self.take(name, whole.detach()), whole.requires_grad)
                vars(part).update(vars(whole))  # marks such as _no_weight_decay
                owner, _, own_name = name.rpartition(".")
                setattr(layer.get_submodule(owner), own_name, part)
        layer.head_shard, layer.nheads, layer.num_bc_heads = self, len(self.heads), len(self.groups)
        layer.d_inner = layer.nheads * self.headdim
