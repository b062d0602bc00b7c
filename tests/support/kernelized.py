"""Models of transformers that are mapped to this package. Without transformers, importing this skips the file."""

import copy

import pytest
import torch
from kernels import LocalLayerRepository, Mode, kernelize, use_kernel_mapping

from .package import VARIANT, m3

transformers = pytest.importorskip("transformers", minversion="5.23")
if not transformers.utils.is_kernels_available():
    pytest.skip("this transformers does not accept this version of kernels", allow_module_level=True)


def both_ways(model, device):
    """The model as transformers runs it, and a copy that is mapped to this package."""
    theirs = model.to(device)
    with torch.no_grad():  # as initialised, biases are zero and the mixers barely move the logits
        for parameter in theirs.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    mapping = {name: {device: LocalLayerRepository(repo_path=VARIANT, layer_name=name)} for name in m3.layers.__all__}
    with use_kernel_mapping(mapping, inherit_mapping=False):
        return theirs, kernelize(copy.deepcopy(theirs), mode=Mode.TRAINING, device=device)
