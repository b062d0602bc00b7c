"""Assemble a Mamba-1 block from this package's ops, check it against plain PyTorch, and time both.

On a GPU it runs at batch 16 and length 2,048. On a CPU it runs smaller, unless --batch and --length say otherwise.
"""

import argparse
import math
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import Callable

import torch
import torch.nn.functional as F
from kernels import get_kernel
from torch import Tensor, nn

os.environ.setdefault("LOCAL_KERNELS", f"org/mamba3={Path(__file__).resolve().parents[1]}")
m3 = get_kernel("org/mamba3", version=1, trust_remote_code=True)

D_MODEL, D_STATE, D_CONV, EPS = 256, 16, 4, 1e-5
D_INNER, DT_RANK = 2 * D_MODEL, D_MODEL // 16
GPU_BATCH, GPU_LENGTH = 16, 2048
OUTPUT_BOUND, GRADIENT_BOUND = 2e-5, 1e-4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(D_MODEL, eps=EPS)
        self.in_proj = nn.Linear(D_MODEL, 2 * D_INNER, bias=False)
        self.conv1d = nn.Conv1d(D_INNER, D_INNER, D_CONV, groups=D_INNER, padding=D_CONV - 1)
        self.x_proj = nn.Linear(D_INNER, DT_RANK + 2 * D_STATE, bias=False)
        self.dt_proj = nn.Linear(DT_RANK, D_INNER, bias=False)
        self.dt_bias = nn.Parameter(torch.empty(D_INNER).uniform_(math.log(1e-3), math.log(1e-1)))
        self.A_log = nn.Parameter(torch.arange(1.0, D_STATE + 1).log().repeat(D_INNER, 1))
        self.D = nn.Parameter(torch.ones(D_INNER))
        self.out_proj = nn.Linear(D_INNER, D_MODEL, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        """The ops take (batch, channels, length), and read these transposed views where they lie."""
        x, z = self.in_proj(m3.rms_norm(hidden, self.norm.weight, eps=EPS)).chunk(2, dim=-1)
        x = m3.causal_conv1d_fn(x.mT, self.conv1d.weight.squeeze(1), self.conv1d.bias, activation="silu")
        dt, B, C = self.x_proj(x.mT).split([DT_RANK, D_STATE, D_STATE], dim=-1)
        y = m3.selective_scan_fn(
            x, self.dt_proj(dt).mT, -self.A_log.exp(), B.mT, C.mT, self.D, z.mT, self.dt_bias, delta_softplus=True
        )
        return hidden + self.out_proj(y.mT)

    def plain(self, hidden: Tensor) -> Tensor:
        x, z = self.in_proj(self.norm(hidden)).chunk(2, dim=-1)
        x = F.silu(self.conv1d(x.mT)[:, :, : hidden.shape[1]]).mT
        dt, B, C = self.x_proj(x).split([DT_RANK, D_STATE, D_STATE], dim=-1)
        dt = F.softplus(self.dt_proj(dt) + self.dt_bias)
        decays, memories = torch.exp(dt[..., None] * -self.A_log.exp()), (dt * x)[..., None] * B[:, :, None]
        states = [torch.zeros_like(memories[:, 0])]
        for decay, memory in zip(decays.unbind(1), memories.unbind(1)):
            states.append(torch.addcmul(memory, decay, states[-1]))
        y = (torch.stack(states[1:], dim=1) * C[:, :, None]).sum(-1) + self.D * x
        return hidden + self.out_proj(y * F.silu(z))


def error(got: Tensor, want: Tensor) -> float:
    return ((got - want).norm() / want.norm()).item()


def milliseconds(work: Callable[[], object], repeats: int) -> float:
    """The median wall time of a call, the host's share included."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


class Comparison:
    """A block with an input and an output gradient, to be run both ways."""

    def __init__(self, batch: int, length: int, device: str) -> None:
        torch.backends.cudnn.allow_tf32 = False  # or PyTorch's convolution would not be float32
        self.block = Block().to(device)
        self.hidden = torch.randn(batch, length, D_MODEL, device=device, requires_grad=True)
        self.dout = torch.randn_like(self.hidden)

    def train(self, function: Callable[[Tensor], Tensor]) -> list[Tensor]:
        out, leaves = function(self.hidden), [self.hidden, *self.block.parameters()]
        mixed = (out - self.hidden).detach()  # the residual would hide an error
        return [mixed, *torch.autograd.grad(out, leaves, self.dout)]

    def errors(self) -> list[float]:
        """Of the output, and then of each gradient."""
        return [error(*pair) for pair in zip(self.train(self.block), self.train(self.block.plain))]

    def times_ms(self) -> list[tuple[float, float]]:
        """The forward, and the forward with the backward: on this package's ops, and then in plain PyTorch."""
        times = []
        for function, repeats in ((self.block, 20 if self.hidden.is_cuda else 3), (self.block.plain, 3)):
            with torch.no_grad():
                forward = milliseconds(partial(function, self.hidden), repeats)
            times.append((forward, milliseconds(partial(self.train, function), repeats)))
        return times


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=GPU_BATCH if on_gpu else 2)
    parser.add_argument("--length", type=int, default=GPU_LENGTH if on_gpu else 128)
    args = parser.parse_args()
    torch.manual_seed(0)
    comparison = Comparison(args.batch, args.length, "cuda" if on_gpu else "cpu")

    output_error, *gradient_errors = comparison.errors()
    print(
        f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, float32, {tuple(comparison.hidden.shape)}, N {D_STATE}"
    )
    print(f"relative error: {output_error:.1e} in the output, at most {max(gradient_errors):.1e} in a gradient")
    print(f"{'ms':16}{'forward':>10}{'with backward':>16}")
    for name, (forward, with_backward) in zip(("mamba3", "plain PyTorch"), comparison.times_ms()):
        print(f"{name:16}{forward:10.2f}{with_backward:16.2f}")
    if not (output_error <= OUTPUT_BOUND and all(found <= GRADIENT_BOUND for found in gradient_errors)):
        sys.exit("the two blocks disagree")


if __name__ == "__main__":
    main()
