"""Downloading models, from a mock hub on loopback that misbehaves on request."""

import hashlib
import json
import shlex
import shutil
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
import peft
import pytest
import torch
import transformers
from conftest import ROOT, SAMPLE, flags
from huggingface_hub import constants

import clseg
from clseg.cli import main
from clseg.data.corpora import downloads
from clseg.engine.loading import NotFetched, check_available, content_id, is_downloaded, revision
from clseg.engine.models import load_causal

COMMIT = "c0ffee" + "0" * 34


class Hub(BaseHTTPRequestHandler):
    """Serves one repository. `server.fault(path)` gives the status to fail with, if any."""

    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        status = hub.fault(path)
        if status:
            return self.answer(status, {"X-Error-Code": "GatedRepo"} if status in (401, 403) else {})
        if hub.name not in path:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if "/resolve/" in path:
            return self.file(hub.files.get(path.rpartition("/")[2]))
        if path.endswith("additional_chat_templates"):
            return self.file(None)
        listing = [{"type": "file", "path": name, "size": len(body), "oid": "0"} for name, body in hub.files.items()]
        about = {"id": hub.name, "sha": COMMIT, "siblings": [{"rfilename": name} for name in hub.files]}
        self.answer(200, {}, json.dumps(listing if "/tree/" in path else about).encode())

    do_HEAD = do_GET

    def file(self, body):
        if body is None:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        self.answer(200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}, body)

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def sharded(tiny_models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    model, tokenizer = clseg.load_model(tiny_models / "gpt2")
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder, max_shard_size="25KB")
    assert len([*folder.glob("model-*")]) == 3
    return folder


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.name = f"someone/{uuid.uuid4().hex}"
        server.files = files_in(sharded)
        server.requests = []
        server.fault = lambda path: None
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "1")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HOME", str(tmp_path))  # which has no quantised model
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def assert_same(loaded, folder):
    model, tokenizer = loaded
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    torch.testing.assert_close(model.cpu().state_dict(), expected, rtol=0, atol=0)
    assert tokenizer.chat_template == (folder / "chat_template.jinja").read_text()


either_way = pytest.mark.parametrize("commit", [None, COMMIT], ids=["by name", "pinned"])


@either_way
def test_a_download_that_stopped_after_one_shard_is_finished_or_refused_offline(hub, sharded, commit):
    huggingface_hub.snapshot_download(hub.name, revision=commit, ignore_patterns=["model-00002*", "model-00003*"])
    assert not is_downloaded(hub.name, commit)
    with downloads(False), pytest.raises(NotFetched, match="is not cached on this machine") as refusal:
        load_causal(hub.name, commit)
    assert refusal.value.model == hub.name
    assert_same(load_causal(hub.name, commit), sharded)
    assert is_downloaded(hub.name, commit)


@either_way
@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("gated", ["/resolve/", "/model-0"])
def test_a_gated_model_says_to_accept_its_terms_and_log_in(hub, commit, status, gated):
    hub.fault = lambda path: status if gated in path else None
    with pytest.raises(clseg.InputError, match=f"gated; accept its terms at .*{hub.name}.*hf auth login"):
        load_causal(hub.name, commit)


@either_way
def test_a_model_that_does_not_exist_is_unknown(hub, commit):
    with pytest.raises(clseg.InputError, match="unknown model 'someone/absent'"):
        load_causal("someone/absent", commit)


@either_way
def test_one_429_on_every_address_is_tried_again(hub, sharded, commit):
    hub.fault = lambda path: 429 if hub.requests.count(path) == 1 else None
    assert_same(load_causal(hub.name, commit), sharded)


def test_a_mirror_may_answer_a_bare_404_for_a_file_that_the_model_lacks(hub, tiny_models):
    hub.files = files_in(tiny_models / "gpt2")
    del hub.files["generation_config.json"]
    hub.fault = lambda path: 404 if path.endswith(("index.json", "generation_config.json")) else None
    assert clseg.load_model(hub.name)[0].config.n_layer == 2


@pytest.fixture
def run_with_hub_judge(hub, quick, tiny_judge, tmp_path):
    judge = shutil.copytree(tiny_judge, tmp_path / "judge")
    stored = json.loads((judge / "judge.json").read_text())
    stored["card"] |= {"model": hub.name, "revision": COMMIT}
    (judge / "judge.json").write_text(json.dumps(stored))
    settings = quick | {"judge_model": judge, "systems": "pt", "control": False, "max_test": 2, "max_cloze": 2}
    return lambda: main(["run", "--dry-run", *flags(settings)])


def test_a_busy_hub_does_not_cost_a_run_its_judge(hub, run_with_hub_judge, capsys):
    hub.fault = lambda path: 429 if hub.requests.count(path) == 1 else None
    assert run_with_hub_judge() == 0
    assert hub.requests and "without" not in capsys.readouterr().err
    hub.fault = lambda path: 503
    assert run_with_hub_judge() == 2
    assert "the hub answers 503; try again later" in capsys.readouterr().err


def test_only_a_hub_out_of_reach_counts_as_not_fetched(hub):
    check_available(hub.name, COMMIT)
    assert not is_downloaded(hub.name, COMMIT)
    hub.shutdown()
    hub.server_close()
    with pytest.raises(NotFetched, match="the hub cannot be reached"):
        check_available(hub.name, COMMIT)


def test_after_a_pinned_download_the_plain_name_is_found_offline(hub, sharded):
    load_causal(hub.name, COMMIT, depth=1)
    hub.requests.clear()
    with downloads(False):
        assert_same(clseg.load_model(hub.name), sharded)
        assert revision(hub.name) == content_id(hub.name) == COMMIT
    assert_same(clseg.load_model(hub.name), sharded)
    assert hub.requests == []


@either_way
def test_the_offline_advice_downloads_the_missing_model(hub, sharded, commit):
    with downloads(False), pytest.raises(NotFetched) as refusal:
        load_causal(hub.name, commit)
    program, verb, name, *options = shlex.split(str(refusal.value).partition("run: ")[2])
    assert (program, verb) == ("hf", "download")
    patterns = [option.removeprefix("--include=") for option in options if option.startswith("--include=")]
    huggingface_hub.snapshot_download(
        name, allow_patterns=patterns, revision=options[-1] if "--revision" in options else None
    )
    with downloads(False):
        assert_same(load_causal(hub.name, commit), sharded)


@pytest.mark.parametrize("size", ["large", "small"])
def test_offline_a_judge_names_the_command_that_fetches_it(hub, stories, capsys, size):
    advice = f"run: clseg fetch sample -p judge_model {size}"
    with downloads(False):
        with pytest.raises(NotFetched, match=advice) as refusal:
            clseg.judge(stories, model=size)
        assert main(["judge", str(SAMPLE / "roc_val.csv"), "--model", size]) == 2
    assert advice in capsys.readouterr().err
    card = json.loads((ROOT / "data" / "judges" / size / "judge.json").read_text())["card"]
    assert refusal.value.model == card["model"]


def test_offline_the_ready_writer_names_the_command_that_fetches_its_base(hub, capsys):
    with downloads(False):
        assert main(["end", "Tom baked a cake. He left it on the table."]) == 2
    assert "run: clseg fetch sample -p judge_model second" in capsys.readouterr().err


def test_a_pinned_download_is_announced_once_and_refused_if_it_cannot_fit(hub, monkeypatch, capsys):
    with monkeypatch.context() as patched:
        patched.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
        with pytest.raises(clseg.InputError, match="downloading .* GB of disk"):
            load_causal(hub.name, COMMIT)
    for _ in range(2):
        load_causal(hub.name, COMMIT)
    assert capsys.readouterr().err.count(f"Downloading {hub.name}, 0.0 GB") == 1


def test_an_adapter_on_the_hub_brings_its_tokenizer_and_then_works_offline(hub, tiny, tmp_path):
    model, tokenizer = tiny
    tokenizer.chat_template = "the adapter's own"
    lora = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["c_attn"], fan_in_fan_out=True)
    adapted = peft.get_peft_model(model, lora)
    adapted.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    hub.files = files_in(tmp_path / "adapter")
    huggingface_hub.snapshot_download(hub.name, allow_patterns="adapter_*")  # all that PEFT downloads
    expected = adapted.merge_and_unload().state_dict()
    for online in True, False:
        with downloads(online):
            model, tokenizer = clseg.load_model(hub.name)
        torch.testing.assert_close(model.state_dict(), expected)
        assert tokenizer.chat_template == "the adapter's own"


def test_an_adapter_gets_the_revision_of_its_base_that_it_names(hub, tiny, tmp_path):
    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    peft.get_peft_model(tiny[0], lora).save_pretrained(tmp_path / "adapter")
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": hub.name, "revision": COMMIT})
    )
    clseg.load_model(tmp_path / "adapter")
    assert hub.requests and all(COMMIT in path for path in hub.requests)


def test_a_chat_template_is_content_but_leaves_a_stored_revision_valid(sharded, tmp_path):
    folder = shutil.copytree(sharded, tmp_path / "model")
    stored = revision(folder)
    before = content_id(folder)
    (folder / "chat_template.jinja").write_text("another")
    assert content_id(folder) != before
    load_causal(folder, stored)
    (folder / "generation_config.json").write_text("{}")
    with pytest.raises(clseg.InputError, match="has changed since"):
        load_causal(folder, stored)


def test_a_folders_revision_is_the_one_that_format_1_stored(tmp_path):
    for name in "config.json", "model.safetensors", "merges.txt", "tokenizer.model", "chat_template.jinja", "README.md":
        (tmp_path / name).write_text("{}")
    assert revision(tmp_path) == "9a966d0700379bb7b096665a5e53f0ac0e80adc9b2ffcb07fde76f73bda55367"
