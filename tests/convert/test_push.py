"""`push`: Hugging Face's own client against a local server, and a stand-in for ModelScope's client."""

import base64
import json
import shutil
import socket
import sys
import threading
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from tests.convert.helpers import converted
from tests.support.models import build, chat_model_folder
from twinkle_mcore.cli import main
from twinkle_mcore.convert import push

PUBLISHED = {"adapter_config.json", "adapter_model.safetensors", "README.md", "generation_config.json"}
PUBLISHED |= {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}


class Repository:
    def __init__(self):
        self.private, self.files, self.allows = None, {}, True

    def create(self, private):
        self.private = private if self.private is None else self.private


def _handler(repository):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            siblings = [{"rfilename": name} for name in repository.files]
            self._answer({"id": "owner/name", "private": repository.private, "siblings": siblings})

        def do_POST(self):
            body, answer = self.rfile.read(int(self.headers["Content-Length"])), {}
            if self.path == "/api/repos/create" and repository.allows:
                repository.create(json.loads(body)["visibility"] == "private")
                answer = {"url": f"{constants.ENDPOINT}/owner/name"}
            elif "/preupload/" in self.path:
                modes = {"uploadMode": "regular", "shouldIgnore": False}
                answer = {"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]}
            elif "/commit/" in self.path:
                files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
                repository.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
                answer = {"commitUrl": f"{constants.ENDPOINT}/owner/name/commit/{'a' * 40}", "commitOid": "a" * 40}
            self._answer(answer)

        def _answer(self, content):
            self.send_response(200 if repository.allows else 401)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_arguments):
            pass

    return Handler


class ModelScopeClient:
    def __init__(self, repository):
        self._repository = repository

    def create_repo(self, repo_id, *, visibility, exist_ok):
        if not self._repository.allows:
            raise RuntimeError("401: no token")
        self._repository.create({"private": True, "public": False}[visibility])

    def get_model(self, model_id):
        return {"Visibility": 1 if self._repository.private else 5}

    def get_model_files(self, model_id):
        return [{"Path": name} for name in self._repository.files]

    def upload_folder(self, repo_id, folder_path, *, allow_patterns, commit_message):
        for path in Path(folder_path).rglob("*"):
            if any(fnmatch(name := str(path.relative_to(folder_path)), pattern) for pattern in allow_patterns):
                self._repository.files[name] = path.read_bytes()


@pytest.fixture(autouse=True)
def repository(monkeypatch):
    repository = Repository()
    server = HTTPServer(("127.0.0.1", 0), _handler(repository))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    connect = socket.create_connection

    def only_to_the_server(address, *arguments, **options):
        assert address == server.server_address
        return connect(address, *arguments, **options)

    monkeypatch.setattr(socket, "create_connection", only_to_the_server)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    monkeypatch.setitem(sys.modules, "modelscope.hub.api", SimpleNamespace(HubApi=lambda: ModelScopeClient(repository)))
    yield repository
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """With optimizer state, and among the files of a run."""
    folder = tmp_path_factory.mktemp("run")
    build(chat_model_folder(), {"r": 2, "target_modules": ["q_proj"]}).save(str(folder), save_optimizer=True)
    assert (folder / "training_state").is_dir()
    shutil.copytree(chat_model_folder(), folder / "checkpoints" / "step-1")
    for name in ("metrics.jsonl", "optimizer.pt", "optimizer.safetensors", "data.json", ".env"):
        (folder / name).write_text("private")
    return folder


@pytest.fixture(params=["hf", "ms"])
def target(request):
    return f"{request.param}://owner/name"


@pytest.mark.parametrize("flags", [[], ["--public"]])
def test_it_is_private_unless_asked_and_holds_the_adapter_alone(flags, target, checkpoint, repository):
    main(["push", str(checkpoint), target, *flags])
    assert repository.private == (not flags)
    assert repository.files == {name: (checkpoint / name).read_bytes() for name in PUBLISHED}


def test_nothing_goes_to_a_repository_that_is_not_as_asked(target, checkpoint, repository):
    for repository.private, message in ((False, "is not private"), (True, "is private")):
        with pytest.raises(ValueError, match=message):
            push(checkpoint, target, public=repository.private)
    repository.files = {"adapter_config.json": b"{}"}
    with pytest.raises(FileExistsError, match=r"has adapter_config\.json"):
        push(chat_model_folder(), target)
    assert repository.files == {"adapter_config.json": b"{}"}


def test_a_refusal_is_one_line(target, checkpoint, repository):
    repository.allows = False
    with pytest.raises(OSError, match=r"^Could not push to [^\n]*401[^\n]*logged in"):
        push(checkpoint, target)


def test_bad_input_is_refused_before_a_repository_is_made(checkpoint, repository, tmp_path, monkeypatch):
    damaged = shutil.copytree(checkpoint, tmp_path / "damaged")
    (damaged / "adapter_model.safetensors").write_text("cut off")
    monkeypatch.setitem(sys.modules, "modelscope.hub.api", None)
    for folder, target, message in (
        (checkpoint, "owner/name", "Push to hf://OWNER/NAME"),
        (checkpoint, "ms://owner/name", "modelscope extra"),
        (tmp_path / "absent", "hf://owner/name", "does not exist"),
        (tmp_path, "hf://owner/name", "has no config.json"),
        (converted("qwen3"), "hf://owner/name", "convert --to hf"),
        (damaged, "hf://owner/name", "not as it was saved"),
    ):
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            push(folder, target)
    assert repository.private is None
