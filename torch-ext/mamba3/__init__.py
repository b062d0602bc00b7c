"""Precompiled kernels for Mamba-3."""

from ._decode import step
from ._phase import cumulative_angles
from ._plan import Plan, dispatch
from ._prefill import prefill
from ._reference import reference
from ._scan import Gradients, backward, forward
from ._state import State, allocate_state

__all__ = [
    "Gradients",
    "Plan",
    "State",
    "allocate_state",
    "backward",
    "cumulative_angles",
    "dispatch",
    "forward",
    "prefill",
    "reference",
    "step",
]
