"""The modules that stored pickles name, and that are now elsewhere."""

import sys

from ._context import scan as context_scan
from ._layer import module, parallel
from ._model import blocks, config, generate, lm
from ._scan import api, decode, official, phase, plan, reference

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
    "_prefill": api,
    "_reference": reference,
}
sys.modules.update({f"{__package__}.{name}": module for name, module in _MOVED.items()})

# Loading with `weights_only` compares a class's module with the stored name, letter for letter.
_STORED_IN: dict[str, list[type]] = {
    "_layer": [module.Mamba3, module.NormWeight],
    "_model": [lm.Mamba3LM, lm.Scores],
    "_model_blocks": [blocks.AddNorm, blocks.Backbone, blocks.Block, blocks.GatedMLP],
    "_model_config": [config.Config],
    "_model_generation": [generate.Generated],
    "_plan": [plan.Plan],
    "_scan": [api.Gradients],
}
for _name, _classes in _STORED_IN.items():
    for _class in _classes:
        _class.__module__ = f"{__package__}.{_name}"
