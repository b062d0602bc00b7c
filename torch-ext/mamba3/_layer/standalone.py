"""`Mamba3Mixer`: a layer without its projections, for an engine that brings its own."""

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from .._core.checks import check_is_tensor
from .._core.device import Device
from .heads import HeadShard
from .mixed_batch import Decodes, Prompts
from .module import Mamba3, MixerModule


class Mamba3Mixer(MixerModule):
    """What `Mamba3` has between `in_proj` and `out_proj`, under the same names. For inference.

    Args:
        d_model, settings: the arguments of the whole `Mamba3`.
        shard: (rank, size). The mixer holds that rank's share of the heads, and its `nheads` and `d_inner` count only
            those. It communicates nothing: the ranks' results are to be summed after `out_proj`.
    """

    head_shard: HeadShard

    def __init__(
        self,
        d_model: int,
        *,
        shard: Sequence[int] = (0, 1),
        device: Device = None,
        dtype: Optional[torch.dtype] = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        is_pair = isinstance(shard, (tuple, list)) and [type(x) for x in shard] == [int, int]
        if not is_pair or not 0 <= shard[0] < shard[1]:
            raise ValueError(f"shard: expected integers (rank, size) with 0 <= rank < size, got {shard!r}")
        layer = Mamba3(d_model, device="meta", dtype=dtype, **settings)
        del layer.in_proj, layer.out_proj, layer.context_group
        HeadShard.of(layer, *shard).cut(layer)
        vars(self).update(vars(layer))
        self.to_empty(device=torch.get_default_device() if device is None else device)
        modules: Any = self.modules()
        for module in modules:
            module.reset_parameters()

    def forward(
        self,
        projected: Tensor,
        state: Sequence[Tensor],
        decodes: Optional[Decodes] = None,
        prompts: Optional[Prompts] = None,
        **options: Any,
    ) -> Tensor:
        """`mix_projected`."""
        return self.mix_projected(projected, state, decodes, prompts, **options)

    def shard_indices(self, name: str) -> Optional[tuple[int, Tensor]]:
        """The axis along which a parameter of `Mamba3` is split, and the indices that this rank holds, on the CPU.

        `name` is as in the layer's state dict, and may be "in_proj.weight" or "out_proj.weight". The result is None for
        a parameter that every rank holds whole.
        """
        return self.head_shard.indices(name) if self.head_shard.is_split(name) else None

    def take_shard(self, name: str, whole: Tensor) -> Tensor:
        """This rank's part of the whole layer's parameter `name`, or of any tensor that has that axis in its place."""
        check_is_tensor("whole", whole)
        return self.head_shard.take(name, whole)
