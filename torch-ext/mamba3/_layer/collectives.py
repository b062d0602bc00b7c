"""What a layer with sharded heads communicates.

Every rank has the whole input and gets the whole output, so the forward is one sum, after `out_proj`. The backward sums
the gradient of all that several ranks hold and each uses for its own heads: the input, the rows of `in_proj` for B, C
and the angles, and the weights of the norms of B and C.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from .heads import INPUT_WEIGHT, OUTPUT_WEIGHT, HeadShard


class HeadGroup:
    """The ranks that share a layer. Copies of the layer stay in it."""

    def __init__(self, ranks: dist.ProcessGroup) -> None:
        self.ranks = ranks

    def __deepcopy__(self, memo: Any) -> HeadGroup:
        return self

    def __reduce__(self) -> Any:
        raise TypeError("mamba3: a module with sharded heads cannot be pickled; save `gather_heads(module)` instead")

    def summed(self, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.ranks)
        return total

    def norm_weights(self, layer: Any) -> tuple[Tensor, ...]:
        """Those of B and C. Every call of the layer comes by here, so its projections are checked too."""
        for name, kind in (("in_proj", ShardedInput), ("out_proj", ShardedOutput)):
            if not isinstance(getattr(layer, name), kind):
                raise ValueError(
                    f"{name}: it was wrapped or replaced after shard_heads, and would miss the sum over the ranks. "
                    "Merge adapters before sharding, or use Mamba3Mixer between projections of your own"
                )
        weights = layer.B_norm.weight, layer.C_norm.weight
        if not torch.is_grad_enabled() or not (weights[0].requires_grad or weights[1].requires_grad):
            return weights
        return _SumGradient.apply(torch.stack(weights), self).unbind()


class _Sum(torch.autograd.Function):
    """This and `_SumGradient` are each other's backward, so that a gradient can be differentiated again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: HeadGroup) -> Tensor:
        ctx.group = group
        return group.summed(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumGradient.apply(gradient, ctx.group), None


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: HeadGroup) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, ctx.group), None


class _SumGradientOfSharedRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, group: HeadGroup, shard: HeadShard) -> Tensor:
        ctx.group, ctx.shard = group, shard
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("mamba3: with sharded heads, the gradient of in_proj's weight cannot have a graph")
        shard, groups = ctx.shard, ctx.shard.groups
        z, x, B, C, dt, A, trap, angles = shard.widths
        values, keys, scalars, angles = gradient.split([z + x, B + C, dt + A + trap, angles])
        if shard.ngroups % shard.size == 0:  # each group has one owner
            angles = ctx.group.summed(angles) if shard.num_angles else angles
        else:
            own = keys.unflatten(0, (2 * shard.mimo_rank, len(groups), shard.d_state))
            whole = own.new_zeros(shard.ngroups, *own[:, 0].shape)
            for index, source in enumerate(groups):
                whole[source] += own[:, index]
            total = ctx.group.summed(torch.cat([whole.flatten(0, 2), angles]))
            split = total.shape[0] - shard.num_angles
            whole, angles = total[:split].view_as(whole), total[split:]
            keys = torch.stack([whole[source] for source in groups], 1).flatten(0, 2)
        return torch.cat([values, keys, scalars, angles]), None, None


class _ShardedLinear(nn.Linear):
    """`shard_heads` turns a layer's projections into these in place, so that they keep their hooks."""

    group: HeadGroup
    shard: HeadShard
    weight_name: str

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the whole weight, so that ranks with one seed agree with each other and with an unsharded layer."""
        shape = list(self.weight.shape)
        shape[self.weight_name == OUTPUT_WEIGHT] = self.shard.whole_length(self.weight_name)
        whole = nn.Linear(shape[1], shape[0], bias=False, device=self.weight.device, dtype=self.weight.dtype)
        self.weight.copy_(self.shard.take(self.weight_name, whole.weight))


class ShardedInput(_ShardedLinear):
    weight_name = INPUT_WEIGHT
    takes_padding = True

    def forward(self, u: Tensor, padding: int = 0) -> Tensor:
        weight: Tensor = self.weight
        if torch.is_grad_enabled():
            u, weight = (
                _SumGradient.apply(u, self.group),
                _SumGradientOfSharedRows.apply(weight, self.group, self.shard),
            )
        return F.linear(u, F.pad(weight, (0, 0, 0, padding)) if padding else weight)


class ShardedOutput(_ShardedLinear):
    weight_name = OUTPUT_WEIGHT

    def forward(self, y: Tensor) -> Tensor:
        out = F.linear(y, self.weight)
        if torch.is_grad_enabled():
            return _Sum.apply(out, self.group)
        dist.all_reduce(out, group=self.group.ranks)
        return out
