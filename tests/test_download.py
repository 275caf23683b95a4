"""Downloads, against a server on loopback that misbehaves on request."""

import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import datasets
import pytest
from conftest import SAMPLE

import clseg
from clseg.data import corpora as corpora_module
from clseg.data.corpora import REMOTES, Remote, blob_id, fetch, locate, read_sst2
from clseg.experiment.pipeline import Pipeline
from clseg.experiment.presets import load_settings

FILES = {name: SAMPLE / name for name in REMOTES} | {"train_unsupervised.json": SAMPLE / "timetravel_train.jsonl"}


@pytest.fixture
def server(monkeypatch):
    faults = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fault, body = faults.pop(0) if faults else "", FILES[self.path[1:]].read_bytes()
            if fault == "404":
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write({"truncated": body[:20], "stalled": body[:20], "corrupt": body[::-1]}.get(fault, body))
            time.sleep(fault == "stalled")

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        remotes = {name: Remote(blob_id(path.read_bytes()), REMOTES[name].credit) for name, path in FILES.items()}
        monkeypatch.setattr(corpora_module, "SOURCE", f"http://127.0.0.1:{http.server_port}/")
        monkeypatch.setattr(corpora_module, "REMOTES", remotes)
        monkeypatch.setattr(corpora_module, "fetch", partial(fetch, timeout=0.4, pause=0))
        yield http, faults
        http.shutdown()


@pytest.mark.parametrize("fault", ["truncated", "corrupt", "404", "stalled"])
def test_a_fault_is_retried_and_leaves_nothing_behind(server, tmp_path, fault):
    server[1].extend([fault] * 5)
    with pytest.raises(clseg.InputError, match=f"cannot fetch roc_val.csv .* put it at {tmp_path}"):
        locate(tmp_path, "roc_val.csv", download=True)
    assert [path.name for path in tmp_path.iterdir() if path.suffix != ".lock"] == []
    assert locate(tmp_path, "roc_val.csv", download=True).read_bytes() == FILES["roc_val.csv"].read_bytes()


def test_offline_it_says_which_file_to_put_where(server, tmp_path):
    server[0].shutdown()
    server[0].server_close()
    with pytest.raises(clseg.InputError, match="no connection.*download http.*/roc_val.csv and put it at"):
        locate(tmp_path, "roc_val.csv", download=True)


def test_a_run_fetches_what_it_lacks_and_gives_credit(server, quick, tmp_path, capsys, monkeypatch):
    sst2 = datasets.Dataset.from_dict({"idx": [0, 1], "sentence": ['so "good"', "bad"], "label": [1, 0]})
    monkeypatch.setattr(datasets, "load_dataset", lambda name, split: sst2)
    pipeline = Pipeline(load_settings("paper", **quick, data_dir=tmp_path / "new"))
    assert len(pipeline.data.pairs) == 24
    assert read_sst2(tmp_path / "new" / "sst2_train.tsv") == [('so "good"', 1), ("bad", 0)]
    shown = capsys.readouterr().err
    assert all(credit in shown for credit in ("Mostafazadeh", "Qin", "Socher", "Terms"))


def test_the_pinned_checksums_are_those_of_the_real_files(corpora):
    for name in "roc_val.csv", "roc_test.csv", "sct_1.0_val.csv", "sct_1.0_test.csv":
        assert blob_id((corpora / name).read_bytes()) == REMOTES[name].blob_id
