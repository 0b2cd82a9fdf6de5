"""The small files beside a model's weights."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from twinkle_mcore.runtime.files import read_json
from twinkle_mcore.runtime.hub import DESCRIPTION_FILES, LICENCE_FILES

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SMALL_FILES = (*DESCRIPTION_FILES, "additional_chat_templates/*.jinja", *LICENCE_FILES)
REMOTE_CODE = "auto_map"  # in a config: Python files, which do not travel. `trust_remote_code` would look for them.
_CACHED_REPOSITORY = re.compile(r"models--(.+?)--(.+)")


def files_in(folder: Path, patterns: Iterable[str]) -> list[str]:
    found = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return sorted(path.relative_to(folder).as_posix() for path in found)


def copy_files(source: Path, destination: Path, patterns: Iterable[str], leave: Sequence[str] = ()) -> None:
    for name in files_in(source, patterns):
        if name not in leave:
            (destination / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, destination / name)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def public_name(name: str) -> str:
    """A folder in Hugging Face's cache has a hub id too. Any other id or path stays as it is."""
    path = Path(name)
    cached = path.is_absolute() and path.parent.name == "snapshots" and _CACHED_REPOSITORY.fullmatch(path.parts[-3])
    return f"{cached[1]}/{cached[2]}" if cached else name


def is_hub_id(name: str) -> bool:
    return not os.path.isabs(name) and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name) is not None


def add_stop_tokens(folder: Path, tokens: Iterable[int], config: Any) -> None:
    """Make generation stop at these too. A base model's config often names only the end of a document."""
    path = folder / GENERATION_CONFIG
    if path.is_file():
        settings = read_json(path)
    else:
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        settings = {name: value for name in names if (value := getattr(config, name, None)) is not None}
    known = _as_list(settings.get("eos_token_id"))
    if added := [token for token in dict.fromkeys(tokens) if token not in known]:
        settings.pop("_from_model_config", None)  # With it, transformers may derive the settings afresh.
        write_json(path, settings | {"eos_token_id": known + added})


def stop_tokens_in(folder: Path) -> list[int]:
    path = folder / GENERATION_CONFIG
    return _as_list(read_json(path).get("eos_token_id")) if path.is_file() else []


def _as_list(tokens: int | list[int] | None) -> list[int]:
    return tokens if isinstance(tokens, list) else [] if tokens is None else [tokens]
