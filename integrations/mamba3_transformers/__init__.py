"""Mamba-3 as a transformers model. Importing this package registers it with the Auto classes."""

import sys

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .backbone import Mamba3Model
from .cache import Mamba3Cache
from .configuration import Mamba3Config
from .heads import Mamba3ForCausalLM, Mamba3ForSequenceClassification
from .pretrained import Mamba3PreTrainedModel

__all__ = [
    "Mamba3Cache",
    "Mamba3Config",
    "Mamba3ForCausalLM",
    "Mamba3ForSequenceClassification",
    "Mamba3Model",
    "Mamba3PreTrainedModel",
]

AutoConfig.register(Mamba3Config.model_type, Mamba3Config)
AutoModel.register(Mamba3Config, Mamba3Model)
AutoModelForCausalLM.register(Mamba3Config, Mamba3ForCausalLM)
AutoModelForSequenceClassification.register(Mamba3Config, Mamba3ForSequenceClassification)

# Registering leaves two places out. Trainer shifts smoothed labels only for the classes in this table, and
# `transformers serve` looks a checkpoint's architecture up in the library's namespace.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[Mamba3Config.model_type] = Mamba3ForCausalLM.__name__
vars(sys.modules["transformers"]).setdefault(Mamba3ForCausalLM.__name__, Mamba3ForCausalLM)
