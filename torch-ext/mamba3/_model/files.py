"""A checkpoint's files: `config.json`, and the weights in PyTorch's format or as safetensors, whole or in shards."""

import dataclasses
import json
import os
import pickle
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .config import Config
from .sources import Folder, Source, optional_module
from .weights import EMBEDDING, HEAD, metadata_of, unwrapped, with_metadata

CONFIG_FILE, WEIGHTS_FILE = "config.json", "pytorch_model.bin"
_INDEX = ".index.json"
# What `write_folder` writes comes first, so that it wins over what the folder held before.
_WEIGHTS_FILES = (WEIGHTS_FILE, "model.safetensors", WEIGHTS_FILE + _INDEX, "model.safetensors" + _INDEX)
# Where Lightning and other training loops keep the weights, beside the optimiser's state.
_NESTS = ("state_dict", "model_state_dict", "model", "module")
_LFS_POINTER = b"version https://git-lfs"


def _existing(source: Source, *names: str) -> Path:
    """The first of `names` that is there."""
    file = next(filter(None, map(source.find, names)), None)
    if file is None:
        raise FileNotFoundError(f"{source.name} has no {' or '.join(names)}")
    with file.open("rb") as content:
        if content.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{file} is a Git LFS pointer and not the file itself; fetch that with `git lfs pull`")
    return file


def _read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file}: expected a JSON object, got {type(content).__name__}")
    return content


def read_settings(source: Source) -> dict[str, Any]:
    return _read_json(_existing(source, CONFIG_FILE))


def read_weights(source: Source) -> tuple[dict[str, Tensor], Path]:
    """On the CPU, mapped where the format allows, and the file that holds or lists them. No code in a file is run."""
    file = _existing(source, *_WEIGHTS_FILES)
    weights = _read_shards(source, file) if file.name.endswith(_INDEX) else _read_tensors(file)
    return unwrapped(weights, str(file)), file


def _read_shards(source: Source, index: Path) -> dict[str, Any]:
    places = _read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(x, str) and Path(x).name == x for x in places.values()):
        raise ValueError(f"{index}: expected a weight_map from each weight's name to that of a file beside it")
    shards = {name: _read_tensors(_existing(source, name)) for name in dict.fromkeys(places.values())}
    for name, shard in places.items():
        if name not in shards[shard]:
            raise ValueError(f"{index} puts {name} in {shard}, which does not have it")
    return {name: shards[shard][name] for name, shard in places.items()}


def _read_tensors(file: Path) -> Mapping[str, Any]:
    return _read_safetensors(file) if file.suffix == ".safetensors" else _read_pickle(file)


def _read_safetensors(file: Path) -> Mapping[str, Any]:
    damaged = optional_module("safetensors", f"reading {file}").SafetensorError
    try:
        return optional_module("safetensors.torch", f"reading {file}").load_file(file)
    except damaged as error:
        raise ValueError(f"{file} is damaged: {error}") from error


def _read_pickle(file: Path) -> Mapping[str, Any]:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except PermissionError:
        raise
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
        if isinstance(error, pickle.UnpicklingError) and zipfile.is_zipfile(file):
            raise ValueError(
                f"{file} holds more than weights, as a trainer's checkpoint or a whole model does, and is not safe to "
                "load; if you trust it, open it with torch.load and save its state_dict alone"
            ) from error
        raise ValueError(f"{file} is damaged, or holds more than weights and is not safe to load") from error
    if not isinstance(content, Mapping):
        raise ValueError(f"{file}: expected a dictionary of tensors, got {type(content).__name__}")
    return next((content[nest] for nest in _NESTS if isinstance(content.get(nest), Mapping)), content)


def write_folder(folder: Folder, config: Config, weights: Mapping[str, Tensor]) -> None:
    """Write both files beside their places first, so that a failure leaves an earlier checkpoint as it was."""
    copies = {name: x.detach().to("cpu", copy=True) for name, x in weights.items()}
    if config.tie_embeddings:
        copies[HEAD] = copies[EMBEDDING]
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    drafts = {name: folder / f"{name}.{uuid.uuid4().hex}.partial" for name in (WEIGHTS_FILE, CONFIG_FILE)}
    try:
        drafts[CONFIG_FILE].write_text(json.dumps(dataclasses.asdict(config), indent=4) + "\n", encoding="utf-8")
        with drafts[WEIGHTS_FILE].open("wb") as file:
            torch.save(with_metadata(copies, metadata_of(weights)), file)
            file.flush()
            os.fsync(file.fileno())
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
