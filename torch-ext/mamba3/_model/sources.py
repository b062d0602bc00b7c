"""Where a checkpoint's files come from: a folder, or a repository on the Hugging Face Hub."""

import importlib
import os
import re
from pathlib import Path
from typing import Any, Optional, Union

Folder = Union[str, os.PathLike]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def optional_module(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        raise ImportError(f"{purpose} needs the package {package}: pip install {package}") from error


class LocalFolder:
    def __init__(self, folder: Path) -> None:
        self.folder, self.name = folder, str(folder)

    def find(self, name: str) -> Optional[Path]:
        return self.folder / name if (self.folder / name).is_file() else None


class HubRepository:
    """Downloads only the files that are asked for, all from the commit that the first came from."""

    def __init__(self, name: str, revision: Optional[str]) -> None:
        purpose = f"{name} is not a folder, and reading it as a Hub id"
        self.hub = optional_module("huggingface_hub", purpose)
        self.errors = optional_module("huggingface_hub.errors", purpose)
        self.name, self.revision, self.is_pinned = name, revision, False

    def find(self, name: str) -> Optional[Path]:
        try:
            file = Path(self.hub.hf_hub_download(self.name, name, revision=self.revision))
        except (self.errors.EntryNotFoundError, self.errors.HfHubHTTPError, self.errors.HFValidationError) as error:
            if not self.is_pinned:
                message = f"{self.name} is not a folder, and the Hub has no {name} for that id: {error}"
                raise FileNotFoundError(message) from error
            status = getattr(getattr(error, "response", None), "status_code", None)
            if (
                isinstance(error, self.errors.EntryNotFoundError) or status == 404
            ):  # offline, the cache may have another
                return None
            raise
        if not self.is_pinned:
            self.revision, self.is_pinned = file.parent.name, True  # the cache names a snapshot by its commit
        return file


Source = Union[LocalFolder, HubRepository]


def open_source(name: Folder, revision: Optional[str]) -> Source:
    if not isinstance(name, (str, os.PathLike)):
        raise TypeError(f"folder: expected a path or a Hub id, got {type(name).__name__}")
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise ValueError(f"revision: it goes with a Hub id, and {folder} is a folder")
        return LocalFolder(folder)
    if folder.exists():
        raise FileNotFoundError(f"{folder} is a file; give the folder that has the configuration and the weights")
    if isinstance(name, str) and _HUB_ID.fullmatch(name):
        return HubRepository(name, revision)
    raise FileNotFoundError(f"{folder} is neither a folder nor a Hub id, which is a string such as 'owner/model'")
