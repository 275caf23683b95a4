"""A model as rater, against a server on this machine that misbehaves on request. Its ratings are SYNTHETIC."""

import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import clseg
from clseg.cli import main
from clseg.report.rater import read_reply
from clseg.report.rating_page import SCALES
from clseg.report.study import make_study, score_study

SECRET = "sk-not-a-real-key"
STORIES = [clseg.Story(name, (f"Story {name}.",), "Gold.") for name in "ab"]
ENDINGS = {"first_system": {"a": "Good.", "b": "Good too."}, "second_system": {"a": "Bad.", "b": "Bad too."}}


def rating(level):
    return json.dumps(dict.fromkeys(SCALES, level) | {"error": "none" if level else "conflicting"})


def completion(text):
    return 200, json.dumps({"choices": [{"message": {"content": text}}]})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.heard.append((self.path, self.headers["Authorization"], body, time.monotonic()))
        planned = self.server.script.pop(0) if self.server.script else None
        if planned == "stall":
            self.server.over.wait(10)
            return
        status, text = planned or completion(rating(3 * ("Ending: Good" in body["messages"][0]["content"])))
        self.send_response(status)
        self.send_header("Retry-After", "1" if status == 429 else "0")
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.heard, server.script, server.over = [], [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.over.set()
        server.shutdown()


@pytest.fixture
def key(tmp_path):
    return make_study(STORIES, ENDINGS, tmp_path, count=2, raters=1)


@pytest.fixture
def rate(server, key, monkeypatch):
    """Runs the command, after planning the server's first answers."""
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)

    def rate(*script, options=()):
        server.script[:], url = script, f"http://127.0.0.1:{server.server_port}/v1"
        return main(["study", "rate", str(key), "--url", url, "--model", "org/Big", "--parallel", "1", *options])

    return rate


def scored(key, *others):
    return score_study(key, [*key.parent.glob("model-rated/*.csv"), *others])


def test_a_model_rates_blind_and_is_marked_and_its_key_is_never_stored(rate, server, key, capsys):
    assert rate() == 0 and rate() == 0 and len(server.heard) == 4
    result = scored(key)
    assert result["model_rated"] and result["raters"] == ["model:org/big"]
    assert [row["causal"] for row in result["table2_mean"].values()] == [3, 0]
    assert {heard[:2] for heard in server.heard} == {("/v1/chat/completions", f"Bearer {SECRET}")}
    assert "_system" not in str(server.heard)
    stored = b"".join(path.read_bytes() for path in key.parent.rglob("*") if path.is_file())
    assert SECRET.encode() not in stored and SECRET not in str(capsys.readouterr())


def test_a_models_ratings_are_kept_apart_from_peoples(rate, key):
    rate()
    sheet = key.parent / "raters" / "rater1.csv"
    sheet.write_text(sheet.read_text("utf-8-sig").replace(",,,,,,", ",1,1,1,1,1,"))
    result = scored(key, sheet)
    assert not result["model_rated"] and result["table2_mean"]["first_system"]["order"] == 1
    own = result["models"]["model:org/big"]
    assert own["model_rated"] and own["table2_mean"]["first_system"]["order"] == 3
    assert own["alpha_with_people"]["order"] < 0.5


def test_rate_limits_time_outs_and_server_errors_are_waited_out(rate, server, key):
    assert rate((429, ""), None, "stall", None, (503, ""), options=["--timeout", "1"]) == 0
    assert len(server.heard) == 7 and server.heard[1][3] - server.heard[0][3] >= 1 and scored(key)


@pytest.mark.parametrize("bad", [completion("Lovely!"), completion(rating(4)), completion(None), (200, "<html>")])
def test_a_malformed_reply_is_asked_for_again_and_never_guessed(rate, server, key, capsys, bad):
    assert rate(bad, None, bad, bad, bad) == 1 and "1 of 4 endings got no usable reply" in capsys.readouterr().err
    with pytest.raises(clseg.InputError, match="1 of this sheet's 4 endings are unfinished"):
        scored(key)
    asked = len(server.heard)
    assert rate() == 0 and len(server.heard) == asked + 1 and scored(key)


@pytest.mark.parametrize(
    "failure, status, message",
    [
        ((401, f"bad key {SECRET}"), 2, "put the key in OPENAI_API_KEY"),
        ((404, f"no such model for {SECRET}"), 2, "no such model"),
        ((429, "out of credit"), 1, "out of credit"),
        ((307, ""), 1, "answered 307"),
        ("stall", 1, "timed out"),
    ],
)
def test_a_failure_is_one_line_and_the_run_goes_on_from_it(rate, server, key, capsys, failure, status, message):
    assert rate(None, *[failure] * 3, options=["--retries", "0", "--timeout", "1"]) == status
    said = capsys.readouterr().err.splitlines()[-1]
    assert message in said and SECRET not in said
    asked = len(server.heard)
    assert rate() == 0 and len(server.heard) == asked + 3


def test_an_option_that_the_server_refuses_is_left_out(rate, server):
    assert rate((400, "Unsupported parameter: temperature"), (422, "unexpected field response_format")) == 0
    assert [len(body) for _, _, body, _ in server.heard] == [4, 3, 2, 2, 2, 2]


def test_the_last_whole_answer_of_a_reply_counts():
    assert read_reply(f"<think>{rating(1)}? {{no}}</think>{rating('2').upper()}")["order"] == 2
    assert not any(map(read_reply, [rating(1.5), rating(True), rating(3).replace("none", "odd"), "{}", ""]))


@pytest.mark.skipif("CLSEG_RATER_URL" not in os.environ, reason="set CLSEG_RATER_URL to a local llama-server")
def test_a_real_server(key):
    assert main(["study", "rate", str(key), "--url", os.environ["CLSEG_RATER_URL"], "--model", "local"]) == 0
    assert scored(key)["raters"] == ["model:local"]
