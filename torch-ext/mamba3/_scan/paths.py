"""What the kernels and PyTorch both offer. The caller of all but `forward` has switched autograd off."""

from collections.abc import Sequence
from typing import Optional, Protocol

from torch import Tensor

from .._state import State
from . import torch_path
from .call import Call, PrefillTargets, Targets
from .kernel_path import SCAN_KERNELS


class Path(Protocol):
    def forward(self, call: Call, return_state: bool) -> tuple[Tensor, Optional[State]]:
        """Differentiable."""

    def backward(
        self, call: Call, wanted: Sequence[bool], dy: Tensor, dstate: Sequence[Optional[Tensor]]
    ) -> list[Optional[Tensor]]:
        """A gradient for each of `call.fields()` that is wanted, and None for the others."""

    def prefill(self, call: Call, targets: PrefillTargets) -> Tensor:
        """Advances rows of `call.state`, and returns y."""

    def step(self, call: Call, given: list[Tensor], targets: Targets) -> None:
        """`given` are the inputs with the axes that the caller gave, by which the kernel knows the call again."""


def path_of(call: Call, kernels: Path = SCAN_KERNELS) -> Path:
    return torch_path if call.path == "torch" else kernels
