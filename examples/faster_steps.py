"""Three ways past an eager training step: compiled blocks, one CUDA graph, and FP8 projections."""

from __future__ import annotations

from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Step = Callable[[Tensor], Tensor]  # from a batch to its loss, with the backward and the optimizer inside

WARM_UP_STEPS = 3  # they compile, and make the optimizer's state
FP8_MULTIPLE = 16  # of every side of a product


def compile_blocks(model: Any) -> None:
    """The blocks share their code, so this compiles two of them and not the whole depth."""
    for block in model.backbone.layers:
        block.compile(fullgraph=True)


class InOneGraph:
    """A step that is replayed from a CUDA graph. The optimizer needs `capturable=True` and a tensor for its rate."""

    def __init__(self, step: Step) -> None:
        self.step, self.calls = step, 0
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def __call__(self, batch: Tensor) -> Tensor:
        self.calls += 1
        if self.calls <= WARM_UP_STEPS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                loss = self.step(batch)
            torch.cuda.current_stream().wait_stream(self.stream)
            return loss
        if self.calls == WARM_UP_STEPS + 1:
            self.batch = batch.clone()
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.loss = self.step(self.batch)
        if batch.shape != self.batch.shape:  # a last batch of one row would be broadcast
            raise ValueError(f"the graph takes batches of shape {tuple(self.batch.shape)}, got {tuple(batch.shape)}")
        self.batch.copy_(batch)
        self.graph.replay()
        return self.loss.clone()


def quantised(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """x in FP8, and the one scale that gives it back."""
    limit = torch.finfo(dtype).max
    scale = x.abs().amax().float().clamp_min(1e-12) / limit
    return (x.float() / scale).clamp(-limit, limit).to(dtype), scale


def product(left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor) -> Tensor:
    """left @ right.T"""
    return torch._scaled_mm(left.contiguous(), right.contiguous().T, left_scale, right_scale, out_dtype=torch.bfloat16)


class FP8Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        (x, x_scale), (weight, weight_scale) = quantised(x, torch.float8_e4m3fn), quantised(weight, torch.float8_e4m3fn)
        ctx.save_for_backward(x, weight, x_scale, weight_scale)
        return product(x, weight, x_scale, weight_scale)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, x_scale, weight_scale = ctx.saved_tensors
        dy, dy_scale = quantised(dy, torch.float8_e5m2)
        return product(dy, weight.T, dy_scale, weight_scale), product(dy.T, x.T, dy_scale, x_scale)


class FP8Linear(nn.Module):
    """A projection under bfloat16 autocast, whose first `rows` run in FP8. The state dict is the same."""

    def __init__(self, linear: nn.Linear, rows: int) -> None:
        super().__init__()
        self.weight, self.rows = linear.weight, rows - rows % FP8_MULTIPLE

    def forward(self, x: Tensor) -> Tensor:
        y = FP8Product.apply(x.flatten(0, 1), self.weight[: self.rows]).unflatten(0, x.shape[:2])
        return y if self.rows == len(self.weight) else torch.cat([y, F.linear(x, self.weight[self.rows :])], 2)


def use_fp8(model: Any) -> None:
    """Call `compile_blocks` afterwards, which fuses the casts. A batch must have a multiple of 16 tokens."""
    for block in model.backbone.layers:
        mixer = block.mixer
        # The last rows give dt, A, trap and the angles. The scan sums those over the sequence, so they keep their bits.
        mixer.in_proj = FP8Linear(mixer.in_proj, mixer.in_proj.out_features - 3 * mixer.nheads - mixer.num_rope_angles)
        for parent, name in ((mixer, "out_proj"), (block.mlp, "fc1"), (block.mlp, "fc2")):
            if parent is not None:
                setattr(parent, name, FP8Linear(getattr(parent, name), getattr(parent, name).out_features))
