"""Mamba-3 under the alias, where a float32 SISO scan runs in bfloat16 and the activation of A has one default."""

import functools
from collections.abc import Sequence
from typing import Any, Optional, Union

import torch
from torch import Tensor

from .._core.checks import check_is_tensor
from .._layer import module
from .._model.fingerprint import vouch_for
from .._model.mixer_model import BLOCK_LAYERS
from .._scan import official
from .decode import beside, cast
from .startup.sitecustomize import read_settings


def mamba3_siso_combined(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    Angles: Tensor,
    D: Optional[Tensor] = None,
    Z: Optional[Tensor] = None,
    Input_States: Optional[Sequence[Tensor]] = None,
    chunk_size: int = 64,
    return_final_states: bool = False,
    cu_seqlens: Optional[Tensor] = None,
) -> Union[Tensor, tuple[Tensor, ...]]:
    """`mamba3.mamba3_siso_combined`, in bfloat16 if Q, K, V and Z are float32 or of several dtypes."""
    check_is_tensor("V", V)
    is_alike = all([x.dtype == V.dtype for x in (Q, K, Z) if isinstance(x, Tensor)])  # noqa: C419
    dtype = V.dtype if is_alike and V.dtype != torch.float32 else torch.bfloat16
    Q, K, V, Z = cast(dtype, Q, K, V, Z)
    ADT, DT, Trap, Q_bias, K_bias, Angles, D = beside(dtype, ADT, DT, Trap, Q_bias, K_bias, Angles, D)
    states = beside(dtype, *Input_States) if isinstance(Input_States, (tuple, list)) else Input_States
    tensors = Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, Z
    return official.mamba3_siso_combined(*tensors, states, chunk_size, return_final_states, cu_seqlens)


class Mamba3(module.Mamba3):
    """`mamba3.Mamba3` with the alias's defaults for `scan_dtype` and `A_activation`."""

    default_activation: Optional[str] = None

    @functools.wraps(module.Mamba3.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._take_defaults()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "context_group" not in state:  # the official layer was pickled
            self.context_group = self.path = None
            self._take_defaults()

    def _take_defaults(self) -> None:
        if self.scan_dtype is None and not self.is_mimo:
            self.scan_dtype = torch.bfloat16
        if "A_activation" not in vars(self) and self.default_activation is not None:
            self.A_activation = self.default_activation


def take_over(A_activation: Optional[str]) -> None:
    """From now on `MambaLMHeadModel` builds this layer, which has this activation by default."""
    Mamba3.default_activation, BLOCK_LAYERS["Mamba3"] = A_activation, Mamba3


vouch_for(Mamba3)
# At once, because a worker may be handed a class and never import `mamba_ssm`.
if _inherited := read_settings():
    take_over(_inherited["A_activation"])
