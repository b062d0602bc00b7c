"""The modules that stored pickles name, and that are now elsewhere."""

import sys

from ._context import scan as context_scan
from ._layer import parallel
from ._model import blocks, config, generate, lm
from ._scan import api, decode, official, phase, plan, prefill, reference

_MOVED = {
    "_decode": decode,
    "_model_blocks": blocks,
    "_model_config": config,
    "_model_generation": generate,
    "_official": official,
    "_parallel": context_scan,
    "_parallel_layer": parallel,
    "_phase": phase,
    "_plan": plan,
    "_prefill": prefill,
    "_reference": reference,
}
sys.modules.update({f"{__package__}.{name}": module for name, module in _MOVED.items()})

# Loading with `weights_only` compares a class's module with the stored name, letter for letter.
api.Gradients.__module__ = f"{__package__}._scan"
plan.Plan.__module__ = f"{__package__}._plan"
generate.Generated.__module__ = f"{__package__}._model_generation"
lm.Scores.__module__ = f"{__package__}._model"
