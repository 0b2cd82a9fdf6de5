import json
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from twinkle_mcore.dataset import Dataset, DatasetMeta
from twinkle_mcore.runtime import hub as hub_module
from twinkle_mcore.runtime.hub import hub_name, resolve_model

DESCRIPTION = ["chat_template.jinja", "config.json", "tokenizer.json"]
CLUTTER = ["README.md", "consolidated.safetensors", "onnx/config.json", "original/tokenizer.model", "pytorch_model.bin"]
SHARDS = ["model.safetensors-1-of-2.safetensors", "model.safetensors-2-of-2.safetensors"]
INDEX = "model.safetensors.index.json"


class StandInHub:
    """One repository behind the `snapshot_download` call that both hubs offer."""

    def __init__(self, folder):
        self.folder = folder
        self.files = {}
        self.downloads = []

    def publish(self, *names):
        self.files = dict.fromkeys(names, json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}))

    def model_info(self, name, timeout):
        return SimpleNamespace(sha="b" * 40, siblings=[SimpleNamespace(rfilename=file) for file in self.files])

    def snapshot_download(self, name, allow_patterns="*", ignore_patterns=(), **_):
        if name != "owner/name":
            raise RuntimeError("No such repository\nRequest id: 1")
        for file, content in self.files.items():
            wanted = any(fnmatch(file, p) for p in allow_patterns) and not any(
                fnmatch(file, p) for p in ignore_patterns
            )
            if wanted and not (self.folder / file).exists():
                time.sleep(0.005)
                self.folder.mkdir(exist_ok=True)
                (self.folder / file).write_text(content)
                self.downloads.append(file)
        return str(self.folder)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch, new_process):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "cache"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    stand_in = StandInHub(tmp_path / "snapshot")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", stand_in.snapshot_download)
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", stand_in.model_info)
    monkeypatch.setitem(sys.modules, "modelscope", SimpleNamespace(snapshot_download=stand_in.snapshot_download))
    return stand_in


def test_local_folders_win_and_names_lose_their_scheme(tmp_path, monkeypatch):
    folder = tmp_path / "owner" / "name"
    folder.mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert resolve_model("owner/name") == resolve_model("~/owner/name") == resolve_model(folder) == folder
    names = [hub_name(text) for text in ("owner/name", "hf://owner/name", "ms://a/b", "a/b")]
    assert names == [str(folder), "owner/name", "a/b", "a/b"]


@pytest.mark.parametrize("scheme", ["", "hf://", "ms://"])
@pytest.mark.parametrize("weights", [["model.safetensors"], ["adapter_model.safetensors"], [INDEX, *SHARDS]])
def test_only_the_needed_files_are_fetched_and_only_once(hub, scheme, weights):
    hub.publish(*DESCRIPTION, *CLUTTER, *weights)
    assert resolve_model(f"{scheme}owner/name", weights=False) == hub.folder
    assert hub.downloads == DESCRIPTION
    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(resolve_model, [f"{scheme}owner/name"] * 3)) == [hub.folder] * 3
    assert hub.downloads == DESCRIPTION + weights


def test_missing_weights_are_named(hub):
    hub.publish(*DESCRIPTION, *CLUTTER)
    with pytest.raises(FileNotFoundError, match="has no safetensors weights"):
        resolve_model("owner/name")
    hub.publish(INDEX, SHARDS[0])
    with pytest.raises(FileNotFoundError, match=f"lacks {SHARDS[1]}"):
        resolve_model("owner/name")


@pytest.fixture
def snapshot(empty_cache):
    repository = empty_cache / "models--owner--name"
    snapshot = repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    for file in ("config.json", "model.safetensors"):
        (snapshot / file).write_text("{}")
    return snapshot


@pytest.fixture
def server(monkeypatch):
    """Hugging Face's route for a model's description, for the real client. With no `reply` it never answers."""
    state, ended = SimpleNamespace(reply=None, requests=[]), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            if state.reply is None:
                ended.wait()
                return
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps({"id": "owner/name", **state.reply}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{listener.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)  # It has a request and a cache of its own.
        yield state
        ended.set()
        listener.shutdown()


def listing(commit, *files):
    return {"sha": commit, "siblings": [{"rfilename": file} for file in files]}


@pytest.mark.parametrize("answers", [True, False])
def test_a_cached_model_costs_one_request_even_if_the_hub_never_answers(snapshot, server, monkeypatch, answers):
    if answers:
        server.reply = listing(snapshot.name, "config.json", "model.safetensors", *CLUTTER)
    else:
        monkeypatch.setattr(hub_module, "_SECONDS_IF_CACHED", 0.5)
    for model_id in ("owner/name", "hf://owner/name"):
        assert resolve_model(model_id, weights=False) == resolve_model(model_id) == snapshot
    assert server.requests == ["/api/models/owner/name"]


@pytest.mark.parametrize("reply", [listing("b" * 40, "config.json"), listing("a" * 40, *DESCRIPTION)])
def test_an_old_or_partial_copy_is_brought_up_to_date(snapshot, server, monkeypatch, reply):
    server.reply = reply
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(return_value="fetched"))
    assert resolve_model("owner/name", weights=False).name == "fetched"


def test_a_silent_hub_is_an_error_without_a_copy_and_is_asked_again(server, monkeypatch):
    with monkeypatch.context() as impatient:
        impatient.setattr(hub_module, "_SECONDS_OTHERWISE", 0.1)
        impatient.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0)
        with pytest.raises(FileNotFoundError, match=r"is not cached, .*timed out"):
            resolve_model("owner/name", weights=False)
    server.reply = listing("a" * 40, "config.json")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**12)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(return_value="fetched"))
    assert resolve_model("owner/name", weights=False).name == "fetched"


def test_offline_the_cache_is_used_silently(empty_cache, snapshot, new_process, capsys):
    assert resolve_model("owner/name") == snapshot
    assert capsys.readouterr() == ("", "")
    shutil.rmtree(empty_cache)
    new_process()
    with pytest.raises(FileNotFoundError, match=r"is not cached, .*offline"):
        resolve_model("owner/name")


@pytest.mark.parametrize(
    ("failure", "kind", "message"),
    [
        (errors.GatedRepoError, ValueError, "^owner/name is gated: [^\n]*$"),
        (errors.RepositoryNotFoundError, FileNotFoundError, "^'owner/name' is neither a local folder nor [^\n]*$"),
    ],
)
def test_the_hubs_refusals_are_one_line(hub, monkeypatch, failure, kind, message):
    error = failure("401\n\nmany lines", response=Mock(headers={}))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(side_effect=error))
    with pytest.raises(kind, match=message):
        resolve_model("owner/name")


@pytest.mark.parametrize(
    ("model_id", "kind", "message"),
    [
        ("./absent", FileNotFoundError, "absent does not exist"),
        (__file__, ValueError, "is a file"),
        ("s3://bucket/model", ValueError, "Unknown scheme"),
        ("", ValueError, "is empty"),
        ("ms://owner/other", FileNotFoundError, "from ModelScope: No such repository$"),
    ],
)
def test_bad_ids(hub, model_id, kind, message):
    with pytest.raises(kind, match=message):
        resolve_model(model_id)


def test_modelscope_is_optional(monkeypatch):
    monkeypatch.setitem(sys.modules, "modelscope", None)
    with pytest.raises(ValueError, match=r"twinkle-mcore\[modelscope\]"):
        resolve_model("ms://owner/name")


def test_a_modelscope_dataset(hub):
    hub.files = {"dataset_infos.json": '{"default": {}}', "README.md": "", "self_cognition.jsonl": '{"query": "q"}'}
    assert list(Dataset(DatasetMeta("ms://owner/name"))) == [{"query": "q"}]
