"""`in_proj` as a layer of vLLM. A rank's rows are no slice: it has its own heads, and shares B, C and the angles."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.lora import utils as lora
from vllm.lora.layers import ColumnParallelLinearWithLoRA
from vllm.model_executor.layers.linear import ColumnParallelLinear

ROW_ALIGNMENT = 8  # elements. The scan would copy a narrower alignment


class InputProjection(ColumnParallelLinear):
    """`rows` are the ones that this rank takes from the `stored_rows` of a checkpoint."""

    def __init__(self, d_model: int, stored_rows: int, rows: Tensor, quant_config: Any, prefix: str) -> None:
        if quant_config is None:  # a row more would break up quantised blocks
            rows = F.pad(rows, (0, -len(rows) % ROW_ALIGNMENT))
        self.stored_rows, self.rows = stored_rows, rows
        size = len(rows) * get_tensor_model_parallel_world_size()
        super().__init__(d_model, size, bias=False, quant_config=quant_config, prefix=prefix, return_bias=False)

    def weight_loader(self, param: nn.Parameter, loaded_weight: Tensor) -> None:
        super().weight_loader(param, self._as_slices(param, loaded_weight))

    def weight_loader_v2(self, param: nn.Parameter, loaded_weight: Tensor) -> None:
        super().weight_loader_v2(param, self._as_slices(param, loaded_weight))

    def _as_slices(self, param: nn.Parameter, stored: Tensor) -> Tensor:
        """A weight or its scales, such that the slice which the base class takes is this rank's rows."""
        axis = getattr(param, "output_dim", None)
        if axis is None or (self.tp_size == 1 and len(self.rows) == self.stored_rows):
            return stored
        if stored.shape[axis] != self.stored_rows:
            raise ValueError(
                f"{self.prefix}: expected {self.stored_rows} rows, got {stored.shape[axis]}. A quantisation that "
                "packs rows together, or scales them in blocks, needs --tensor-parallel-size 1"
            )
        return stored.index_select(axis, self.rows.repeat(self.tp_size).to(stored.device))


class InputProjectionWithLoRA(ColumnParallelLinearWithLoRA):
    @classmethod
    def can_replace_layer(cls, source_layer: nn.Module, *args: Any, **kwargs: Any) -> bool:
        return isinstance(source_layer, InputProjection)

    def slice_lora_b(self, lora_b: Tensor) -> Tensor:
        # The adapters of vLLM's warm-up have the size of a rank's buffer, and are zero.
        is_stored = len(lora_b) == self.base_layer.stored_rows
        if not is_stored and torch.any(lora_b):
            raise ValueError(f"{self.base_layer.prefix}: expected an adapter of {self.base_layer.stored_rows} rows")
        return lora_b[self.base_layer.rows.to(lora_b.device)] if is_stored else lora_b[: self.output_size]


lora._all_lora_classes = (InputProjectionWithLoRA, *lora._all_lora_classes)
