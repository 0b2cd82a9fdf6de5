"""Publish a model or an adapter on Hugging Face or ModelScope."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from twinkle_mcore.checkpoint.description import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, SMALL_FILES, files_in
from twinkle_mcore.checkpoint.folder import MODEL_CARD, finish_interrupted_save
from twinkle_mcore.checkpoint.manifest import verify_files
from twinkle_mcore.runtime.files import shard_names
from twinkle_mcore.runtime.hub import first_line

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DECISIVE = (ADAPTER_CONFIG, _WEIGHTS, _INDEX)  # By these, loaders choose what to read.
_MESSAGE = "Upload with twinkle-mcore"


class _HuggingFace:
    title = "Hugging Face"

    def __init__(self, name: str) -> None:
        from huggingface_hub import HfApi

        self._api, self._name = HfApi(), name

    def create(self, private: bool) -> None:
        self._api.create_repo(self._name, private=private, exist_ok=True)

    def state(self) -> tuple[bool, list[str]]:
        """Whether the repository is private, and its files."""
        info = self._api.model_info(self._name)
        return info.private is True, [file.rfilename for file in info.siblings or ()]

    def upload(self, folder: Path, patterns: list[str]) -> None:
        self._api.upload_folder(
            repo_id=self._name, folder_path=folder, allow_patterns=patterns, commit_message=_MESSAGE
        )


class _ModelScope:
    title = "ModelScope"
    _PRIVATE = 1

    def __init__(self, name: str) -> None:
        try:
            from modelscope.hub.api import HubApi
        except ImportError:
            raise ValueError(
                f"ms://{name} needs the modelscope extra: pip install 'twinkle-mcore[modelscope]'."
            ) from None
        self._api, self._name = HubApi(), name

    def create(self, private: bool) -> None:
        self._api.create_repo(self._name, visibility="private" if private else "public", exist_ok=True)

    def state(self) -> tuple[bool, list[str]]:
        private = self._api.get_model(self._name).get("Visibility") == self._PRIVATE
        return private, [file["Path"] for file in self._api.get_model_files(self._name)]

    def upload(self, folder: Path, patterns: list[str]) -> None:
        self._api.upload_folder(
            repo_id=self._name, folder_path=str(folder), allow_patterns=patterns, commit_message=_MESSAGE
        )


def push(folder: str | os.PathLike[str], target: str, *, public: bool = False) -> list[str]:
    """Upload the weights, configs, tokenizer and card to `hf://OWNER/NAME` or `ms://OWNER/NAME`, and list them.

    Nothing else in the folder is sent: no optimizer state, metrics or earlier checkpoints.
    """
    if not (address := re.fullmatch(r"(hf|ms)://([\w.-]+/[\w.-]+)/?", target)):
        raise ValueError(f"Push to hf://OWNER/NAME or ms://OWNER/NAME, not {target!r}.")
    path = Path(folder).expanduser()
    names = _files_to_publish(path)
    hub = _HuggingFace(address[2]) if address[1] == "hf" else _ModelScope(address[2])
    with _reported(hub.title, target):
        hub.create(private=not public)
        private, present = hub.state()
    if private == public:
        raise ValueError(
            f"{target} exists and is private. Leave out --public, or make it public on {hub.title}."
            if private
            else f"{target} exists and is not private, so nothing was sent. Pass --public, or choose another name."
        )
    if stale := [name for name in _DECISIVE if name in present and name not in names]:
        raise FileExistsError(f"{target} has {stale[0]}, which could be loaded in place of this. Choose another name.")
    with _reported(hub.title, target):
        hub.upload(path, [glob.escape(name) for name in names])
    return names


def _files_to_publish(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise FileNotFoundError(f"The folder {folder} does not exist.")
    finish_interrupted_save(folder)
    if (folder / ADAPTER_CONFIG).is_file():
        needed = [ADAPTER_WEIGHTS]
    elif (folder / _INDEX).is_file() and not (folder / _WEIGHTS).is_file():
        needed = [CONFIG, _INDEX, *shard_names(folder / _INDEX)]
    else:
        needed = [CONFIG, _WEIGHTS]
    if missing := [name for name in needed if not (folder / name).is_file()]:
        hint = " Convert it with `twinkle-mcore convert --to hf`." * any(folder.glob("*.distcp"))
        raise FileNotFoundError(f"{folder} is not a Hugging Face model or adapter: it has no {missing[0]}.{hint}")
    verify_files(folder, lambda name: name in needed and name.endswith(".safetensors"))
    return sorted({*needed, *files_in(folder, (*SMALL_FILES, MODEL_CARD))})


@contextlib.contextmanager
def _reported(hub: str, target: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The two clients' errors share no narrower base.
        raise OSError(
            f"Could not push to {target}: {first_line(error)} (Are you logged in to {hub}, with write access?)"
        ) from None
