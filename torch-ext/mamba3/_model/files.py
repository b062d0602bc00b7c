"""A checkpoint folder as the official code lays it out: `config.json` and `pytorch_model.bin`."""

import dataclasses
import json
import os
import pickle
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Union

import torch
from torch import Tensor, nn

from .config import Config

CONFIG_FILE, WEIGHTS_FILE = "config.json", "pytorch_model.bin"
EMBEDDING, HEAD = "backbone.embedding.weight", "lm_head.weight"
_MOST_NAMED = 12

Folder = Union[str, os.PathLike]


def _existing(folder: Folder, name: str) -> Path:
    if not Path(folder).is_dir():
        raise FileNotFoundError(f"{folder} is not a folder; huggingface_hub.snapshot_download turns a Hub id into one")
    file = Path(folder) / name
    if not file.is_file():
        raise FileNotFoundError(f"{folder} has no {name}")
    return file


def read_settings(folder: Folder) -> dict[str, Any]:
    file = _existing(folder, CONFIG_FILE)
    try:
        settings = json.loads(file.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{file} is not JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{file}: expected a JSON object, got {type(settings).__name__}")
    ssm_cfg = settings.get("ssm_cfg") or {}
    if isinstance(ssm_cfg, dict) and "layer" not in ssm_cfg:
        raise ValueError(f"{file} does not set ssm_cfg.layer to 'Mamba3', so it describes another kind of model")
    return settings


def read_weights(folder: Folder) -> dict[str, Tensor]:
    """On the CPU, mapped from the file where its format allows. No code in the file is run."""
    file = _existing(folder, WEIGHTS_FILE)
    try:
        weights = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except PermissionError:
        raise
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
        raise ValueError(f"{file} is damaged, or holds more than weights and is not safe to load") from error
    if not isinstance(weights, Mapping):
        raise ValueError(f"{file}: expected a dictionary of tensors, got {type(weights).__name__}")
    return dict(weights)


def matched_weights(weights: Mapping[str, Any], model: nn.Module, is_tied: bool, source: str) -> dict[str, Tensor]:
    """Exactly the model's weights, or an error that names the faults. A tied head may be left out."""
    weights = dict(weights)
    if is_tied and EMBEDDING in weights:
        weights.setdefault(HEAD, weights[EMBEDDING])
    shapes = {name: tuple(x.shape) for name, x in model.state_dict().items()}
    faults = []
    for name, shape in shapes.items():
        weight = weights.get(name)
        if weight is None:
            faults.append(f"{name} is missing")
        elif not isinstance(weight, Tensor) or not weight.is_floating_point():
            faults.append(f"{name} is {getattr(weight, 'dtype', type(weight).__name__)}, not a floating-point tensor")
        elif type(weight) not in (Tensor, nn.Parameter):
            faults.append(f"{name} is a {type(weight).__name__}, not a whole, plain tensor")
        elif tuple(weight.shape) != shape:
            faults.append(f"{name} has shape {tuple(weight.shape)}, not {shape}")
    faults += [f"{name} is not a weight of this model" for name in weights if name not in shapes]
    if not faults and is_tied and not _are_same(weights[HEAD], weights[EMBEDDING]):
        faults.append(f"{HEAD} differs from {EMBEDDING}, although tie_embeddings is true")
    if faults:
        more = [f"and {len(faults) - _MOST_NAMED} more"] if len(faults) > _MOST_NAMED else []
        raise ValueError("\n  ".join([f"{source} does not match the configuration:", *faults[:_MOST_NAMED], *more]))
    return weights


def _are_same(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() or torch.equal(a, b)


def write_folder(folder: Folder, config: Config, weights: Mapping[str, Tensor]) -> None:
    """Write both files beside their places first, so that a failure leaves an earlier checkpoint as it was."""
    stored = {name: x.detach().to("cpu", copy=True) for name, x in weights.items()}
    if config.tie_embeddings:
        stored[HEAD] = stored[EMBEDDING]
    Path(folder).mkdir(parents=True, exist_ok=True)
    drafts = {name: Path(folder) / f"{name}.{uuid.uuid4().hex}.partial" for name in (WEIGHTS_FILE, CONFIG_FILE)}
    try:
        drafts[CONFIG_FILE].write_text(json.dumps(dataclasses.asdict(config), indent=4) + "\n", encoding="utf-8")
        with drafts[WEIGHTS_FILE].open("wb") as file:
            torch.save(stored, file)
            file.flush()
            os.fsync(file.fileno())
        for name, draft in drafts.items():
            draft.replace(Path(folder) / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
