"""What the modules share in drawing their initial weights."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, Callable, Optional

import torch
from torch import Tensor, nn


class Reset:
    """Takes the place of one module's `reset_parameters`, so that modules can be reset singly and in any order.

    A subclass would do, but quantisers pick modules by their exact type. The references are weak, or the weights would
    outlive the model until the next garbage collection.
    """

    def __init__(
        self, draw: Callable[..., None], modules: Sequence[Optional[nn.Module]], settings: Sequence[Any]
    ) -> None:
        self.draw, self.modules, self.settings = (
            draw,
            [None if module is None else weakref.ref(module) for module in modules],
            settings,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Reset, (self.draw, [module and module() for module in self.modules], self.settings)

    @torch.no_grad()
    def __call__(self) -> None:
        self.draw(*[module and module() for module in self.modules], *self.settings)


def teach(draw: Callable[..., None], modules: Sequence[Optional[nn.Module]], *settings: Any) -> None:
    """From now on, `reset_parameters` of the first module is `draw(*modules, *settings)`."""
    vars(modules[0])["reset_parameters"] = Reset(draw, modules, settings)


def check_step_sizes(dt_min: float, dt_max: float) -> None:
    if not 0 < dt_min <= dt_max:
        raise ValueError(f"dt_min: expected a number above 0 and at most dt_max = {dt_max}, got {dt_min}")


def random_dt_bias(uniform: Tensor, dt_min: float, dt_max: float, floor: float) -> Tensor:
    """From uniform numbers to the biases whose softplus is log-uniform."""
    low, high = math.log(dt_min), math.log(dt_max)
    dt = (uniform * (high - low) + low).exp().clamp_min(floor)
    return dt + (-(-dt).expm1()).log()


def exempt_from_weight_decay(*parameters: Any) -> None:
    for parameter in parameters:
        parameter._no_weight_decay = True
