"""Where a test of Mamba-3 runs: a device and a path."""

from typing import NamedTuple

import pytest
import torch

from .package import is_hopper, m3


class Target(NamedTuple):
    """Where a test runs, with the dtype and sizes that it uses unless it says otherwise."""

    device: str
    path: str
    dtype: torch.dtype
    headdim: int
    d_state: int

    def forward(self, **call):
        return m3.forward(**call, path=self.path)

    def backward(self, dy, **call):
        return m3.backward(dy, **call, path=self.path)

    def param(self, *values, id=None):
        marks = [pytest.mark.gpu] if self.device == "cuda" else []
        if self.path == "hopper" and torch.cuda.is_available() and not is_hopper():
            marks.append(pytest.mark.skip(reason="needs a Hopper card"))
        kind = "float32" if self.path == "portable" and self.dtype == torch.float32 else None
        kind = "fragments" if self == FRAGMENTS else "panels" if self == PANELS else kind
        return pytest.param(self, *values, marks=marks, id="-".join(filter(None, [self.device, self.path, kind, id])))


CPU = Target("cpu", "torch", torch.float32, headdim=8, d_state=16)
CUDA_TORCH = Target("cuda", "torch", torch.float32, headdim=8, d_state=16)
HOPPER = Target("cuda", "hopper", torch.bfloat16, headdim=64, d_state=128)
# The portable path has two sets of kernels. The fragment kernels serve 16 bits with a d_state up to 128.
FRAGMENTS = HOPPER._replace(path="portable")
# These sizes fill neither their last slice nor their last panel. The first has the fragment kernels too.
PORTABLE = Target("cuda", "portable", torch.bfloat16, headdim=40, d_state=80)
PANELS = PORTABLE._replace(d_state=144)
PORTABLE_FLOAT32 = Target("cuda", "portable", torch.float32, headdim=72, d_state=48)
KERNELS = (HOPPER, FRAGMENTS, PORTABLE, PANELS, PORTABLE_FLOAT32)


def on(*targets):
    return pytest.mark.parametrize("target", [target.param() for target in targets])


siso_and_mimo = pytest.mark.parametrize("rank", [None, 4], ids=["siso", "mimo"])
