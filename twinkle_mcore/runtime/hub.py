"""Turn a model id into a local folder: a path, a Hugging Face id (`hf://`) or a ModelScope id (`ms://`)."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

# A multimodal model cannot be served without those of these that it has.
PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
DESCRIPTION_FILES = [
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    *PROCESSOR_FILES,
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "chat_template.json",
    "chat_template.jinja",
]
LICENCE_FILES = ("LICENSE*", "NOTICE*")
_SINGLE_WEIGHT_FILES = ["model.safetensors", "adapter_model.safetensors"]
_SHARD_INDEX = "model.safetensors.index.json"
_SUBFOLDERS = ["*/*"]
_QUIET_SECONDS = 3
_SECONDS_IF_CACHED, _SECONDS_OTHERWISE = 10, 60  # How long the hub may take to answer.
_SECONDS_AT_MOST = 86_400


class Location(NamedTuple):
    """Where an id points. `name` is an absolute path or a repository id."""

    source: Literal["local", "hf", "ms"]
    name: str


class _Listing(NamedTuple):
    """The newest commit of a Hugging Face repository, and its files."""

    commit: str | None
    files: list[str]


def locate(identifier: str | os.PathLike[str]) -> Location:
    """Classify a model or dataset id without touching the network. A local path need not exist."""
    text = os.fspath(identifier)
    if not text.strip():
        raise ValueError("The id is empty: give a local path or a hub id such as 'owner/name'.")
    scheme, separator, name = text.partition("://")
    if separator:
        if scheme not in ("hf", "ms"):
            raise ValueError(f"Unknown scheme in {text!r}: use hf://, ms:// or a local path.")
        return Location("hf" if scheme == "hf" else "ms", name.strip("/"))
    path = os.path.expanduser(text)
    cannot_be_repository = text.startswith((".", "/", "~")) or text.endswith("/") or text.count("/") > 1
    if os.path.exists(path) or cannot_be_repository or isinstance(identifier, os.PathLike):
        return Location("local", os.path.abspath(path))
    return Location("hf", text)


def hub_name(model_id: str | os.PathLike[str]) -> str:
    """The name under which transformers and PEFT find the model: its id without a scheme, or an absolute path."""
    return locate(model_id).name


def resolve_model(model_id: str | os.PathLike[str], *, weights: bool = True, also: tuple[str, ...] = ()) -> Path:
    """Return a folder with the model's config, tokenizer, files that match `also` and, with `weights`, safetensors.

    A process gets the same folder every time, and asks the hub no more.
    """
    source, name = locate(model_id)
    if source == "local":
        if not os.path.exists(name):
            raise FileNotFoundError(f"The model folder {name} does not exist.")
        if not os.path.isdir(name):
            raise ValueError(f"{name} is a file: give the folder that holds the model.")
        return Path(name)
    try:
        return _resolve_remote(source, name, weights, also)
    except (ValueError, OSError):
        _ask_hugging_face.cache_clear()  # The caller may log in or connect, and try again.
        raise


@cache
def download_modelscope_dataset(name: str) -> Path:
    """Return a folder with the files of a ModelScope dataset."""
    with _download_lock(f"ms/datasets/{name}"):
        return _modelscope_snapshot(name, repo_type="dataset")


def first_line(error: BaseException) -> str:
    """Shorten a library's error so that it fits in a one-line message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@cache
def _resolve_remote(source: str, name: str, weights: bool, also: tuple[str, ...]) -> Path:
    if source == "hf":
        _ask_hugging_face(name)  # Outside the lock, or the ranks would wait for a silent hub one after another.
    fetch = _fetch_from_hugging_face if source == "hf" else _fetch_from_modelscope
    with _download_lock(f"{source}/{name}"):
        small = [*DESCRIPTION_FILES, *also]
        return _fetch_with_weights(fetch, name, small) if weights else fetch(name, small)


def _fetch_with_weights(fetch: Callable[[str, list[str]], Path], name: str, small: list[str]) -> Path:
    folder = fetch(name, [*small, *_SINGLE_WEIGHT_FILES, _SHARD_INDEX])
    if any((folder / file).exists() for file in _SINGLE_WEIGHT_FILES):
        return folder
    if not (folder / _SHARD_INDEX).exists():
        raise FileNotFoundError(f"{name} has no safetensors weights, or they are not cached and the hub is offline.")
    shards = sorted(set(json.loads((folder / _SHARD_INDEX).read_bytes())["weight_map"].values()))
    folder = fetch(name, shards)
    if missing := [shard for shard in shards if not (folder / shard).exists()]:
        raise FileNotFoundError(f"{name} lacks {missing[0]}, or it is not cached and the hub is offline.")
    return folder


def _download_lock(key: str) -> AbstractContextManager[Any]:
    """Let one rank download while the others wait and then find the files cached."""
    from filelock import FileLock
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, ".locks", "twinkle_mcore")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return nullcontext()  # Nothing can be downloaded into a read-only cache.
    if not os.access(folder, os.W_OK):
        return nullcontext()
    return FileLock(folder / f"{hashlib.sha256(key.encode()).hexdigest()}.lock")


def bound_hub_timeout() -> int:
    """The hub client's sockets overflow on the huge values that users set to mean no limit."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _SECONDS_AT_MOST)
    return constants.HF_HUB_ETAG_TIMEOUT


@cache
def _ask_hugging_face(name: str) -> _Listing | Exception:
    """`snapshot_download` would ask this at every call, and wait for the answer without a limit."""
    from huggingface_hub import HfApi

    patience = _SECONDS_IF_CACHED if _cached_snapshot(name) else max(_SECONDS_OTHERWISE, bound_hub_timeout())
    try:
        info = HfApi().model_info(name, timeout=patience)
    except Exception as error:  # The hub client's HTTP library, and so its errors, differ between releases.
        return error
    return _Listing(info.sha, [file.rfilename for file in info.siblings or () if "/" not in file.rfilename])


def _fetch_from_hugging_face(name: str, patterns: list[str]) -> Path:
    import huggingface_hub

    bound_hub_timeout()
    listing, cached = _ask_hugging_face(name), _cached_snapshot(name)
    if isinstance(listing, Exception):
        return _cached_or_refused(name, cached, listing)
    wanted = [file for file in listing.files if any(fnmatchcase(file, pattern) for pattern in patterns)]
    if cached and cached.name == listing.commit and wanted and all((cached / file).exists() for file in wanted):
        return cached
    options = {"allow_patterns": patterns, "ignore_patterns": _SUBFOLDERS, "tqdm_class": _bar_for_slow_downloads()}
    try:
        return Path(huggingface_hub.snapshot_download(name, **options))
    except (huggingface_hub.errors.LocalEntryNotFoundError, huggingface_hub.errors.HfHubHTTPError) as error:
        # Behind a gate, an earlier copy may lack the weights, and the gate is the cause to name.
        is_gated = isinstance(error, huggingface_hub.errors.GatedRepoError)
        return _cached_or_refused(name, None if is_gated else cached, error)


def _cached_or_refused(name: str, cached: Path | None, error: Exception) -> Path:
    from huggingface_hub import errors

    if cached is not None:
        return cached  # It may lack optional files; the caller checks for the weights.
    if isinstance(error, errors.GatedRepoError):
        raise ValueError(
            f"{name} is gated: accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
        ) from None
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        raise FileNotFoundError(
            f"{name!r} is neither a local folder nor a Hugging Face model (for a private one, run `hf auth login`)."
        ) from None
    raise FileNotFoundError(
        f"{name!r} is not a local folder, is not cached, and could not be fetched from Hugging Face: "
        f"{first_line(error.__cause__ or error)}"
    ) from None


def _cached_snapshot(name: str) -> Path | None:
    from huggingface_hub import errors, try_to_load_from_cache

    for marker in ("config.json", "adapter_config.json", "tokenizer_config.json"):
        try:
            found = try_to_load_from_cache(name, marker)
        except errors.HFValidationError:
            return None
        if isinstance(found, str):
            return Path(found).parent
    return None


def _bar_for_slow_downloads() -> Any:
    """A progress bar class that draws nothing in its first seconds, so that cached and small files make no noise."""
    from huggingface_hub.utils import tqdm

    class DelayedBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "delay": _QUIET_SECONDS})

        def refresh(self, *args: Any, **options: Any) -> None:
            if self.format_dict["elapsed"] >= _QUIET_SECONDS:
                super().refresh(*args, **options)

    return DelayedBar


def _fetch_from_modelscope(name: str, patterns: list[str]) -> Path:
    return _modelscope_snapshot(name, allow_patterns=patterns, ignore_patterns=_SUBFOLDERS)


def _modelscope_snapshot(name: str, **options: Any) -> Path:
    try:
        from modelscope import snapshot_download
    except ImportError:
        raise ValueError(f"ms://{name} needs the modelscope extra: pip install 'twinkle-mcore[modelscope]'.") from None
    # ModelScope's exception classes differ between its releases and share no narrower base.
    try:
        return Path(snapshot_download(name, **options))
    except Exception as error:
        try:
            return Path(snapshot_download(name, local_files_only=True, **options))
        except Exception:
            raise FileNotFoundError(f"Could not fetch {name!r} from ModelScope: {first_line(error)}") from None
