"""Downloads, against a hub of our own on this machine."""

import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants, hf_api
from safetensors.torch import save

import nanolook
from nanolook import generate
from nanolook.checkpoint import load_model, read_config
from nanolook.errors import UserError
from nanolook.storage import hub
from nanolook.text.tokenizer import load_tokenizer

NAME = "someone/model"
COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.path.split("?")[0]
        if server.failure == "silent":
            server.ended.wait()
            return
        server.asked.append(path)
        if "/tree/" in path:
            listed = server.files.items()
            answer = [{"type": "file", "path": n, "size": len(c), "oid": n} for n, c in listed]
        else:
            answer = {"id": NAME, "sha": COMMIT}
        is_file = "/resolve/" in path
        body = server.files[path.split("/", 5)[-1]] if is_file else json.dumps(answer).encode()
        status, code = server.failure or (200, "")
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": COMMIT, "Content-Length": len(body)}
        for key, value in (headers | {"ETag": hashlib.sha1(body).hexdigest()}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(trained, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {file.name: file.read_bytes() for file in (trained / "best").iterdir()}
        server.files |= {"generation_config.json": b"{}", "special_tokens_map.json": b"{}"}
        server.files["all_results.json"] = b"{}"
        server.failure, server.ended, server.asked = None, threading.Event(), []
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.ended.set()
        server.shutdown()


def fail(server, how, monkeypatch):
    monkeypatch.setattr(hub, "_TIMEOUT", 0.2 if how == "silent" else 20)
    monkeypatch.setattr(hub, "_TIMEOUT_IF_CACHED", 0.2)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", how == "offline")
    server.failure = None if how == "offline" else how


@pytest.mark.parametrize("how", ["silent", "offline", (503, "")], ids=str)
def test_a_cached_model_opens_whatever_the_hub_does(server, monkeypatch, how):
    folder = hub.find_folder(NAME)
    assert (folder / "model.safetensors").read_bytes() == server.files["model.safetensors"]
    assert not (folder / "all_results.json").exists()
    (folder / "special_tokens_map.json").unlink()
    fail(server, how, monkeypatch)
    assert hub.find_folder(NAME) == hub.find_folder(NAME, weights=False) == folder


@pytest.mark.parametrize("name", ["generation_config.json", "model.safetensors"])
def test_a_cache_that_lacks_what_matters(server, monkeypatch, name):
    (hub.find_folder(NAME) / name).unlink()
    fail(server, "offline", monkeypatch)
    with pytest.raises(UserError, match="cannot be reached"):
        hub.find_folder(NAME)


@pytest.mark.parametrize(
    "how, named",
    [
        ((403, "GatedRepo"), "gated"),
        ((404, "RepoNotFound"), "check the name"),
        ((404, "RevisionNotFound"), "check the revision"),
        ("offline", "cannot be reached"),
        ("silent", "timed out"),
    ],
)
def test_the_hubs_refusals(server, monkeypatch, refusal, how, named):
    fail(server, how, monkeypatch)
    assert named in refusal(generate, "--ckpt", NAME)


def test_every_loader_takes_a_hub_id(server, trained):
    assert load_tokenizer(NAME).fingerprint == load_tokenizer(trained).fingerprint
    assert read_config(NAME) == read_config(trained)
    assert not any("safetensors" in path for path in server.asked)
    assert load_model(NAME).config == nanolook.load(NAME).model.config


def test_a_revision_is_asked_for_and_is_cached_apart(server, monkeypatch, refusal, trained):
    generate.main(["--ckpt", NAME, "--revision", "step-9", "--max-new-tokens", "1"])
    assert any("step-9" in path for path in server.asked)
    assert not any("main" in path for path in server.asked)
    fail(server, "offline", monkeypatch)
    assert nanolook.load(NAME, "step-9").model.config == read_config(f"{NAME}@step-9")
    assert "cannot be reached" in refusal(generate, "--ckpt", NAME)
    assert "needs a hub id" in refusal(generate, "--ckpt", trained, "--revision", "step-9")


def test_every_file_that_changes_the_model_is_fetched(server, trained):
    name = "model.layers.0.mlp.up_proj"
    adapter = {
        f"{name}.lora_A.weight": torch.ones(1, 32),
        f"{name}.lora_B.weight": torch.ones(48, 1),
    }
    config = json.loads(server.files["config.json"]) | {"transformers_weights": "own.safetensors"}
    server.files |= {
        "config.json": json.dumps(config).encode(),
        "own.safetensors": server.files.pop("model.safetensors"),
        "adapter_config.json": b'{"peft_type": "LORA", "r": 1, "lora_alpha": 2}',
        "adapter_model.safetensors": save(adapter),
        "additional_chat_templates/tool_use.jinja": b"tools",
    }
    wanted = load_model(trained / "best").get_submodule(name).weight + 2
    assert load_model(NAME).get_submodule(name).weight.equal(wanted)
    assert load_tokenizer(NAME).files["additional_chat_templates/tool_use.jinja"] == b"tools"


def test_two_threads_download_at_once(server):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(hub.find_folder, [NAME, NAME])
    assert (first / "model.safetensors").read_bytes() == server.files["model.safetensors"]
    assert first == second
