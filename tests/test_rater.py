"""A model as rater, against a server on this machine that misbehaves on request. Its ratings are SYNTHETIC."""

import json
import os
import re
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

import pytest

import clseg
from clseg.cli import main
from clseg.report.rater import question, rate_study, read_reply
from clseg.report.study import SCALES, make_study, score_study
from clseg.reward.service import Endpoint, key_variable_for

SECRET = "sk-not/a+real/key"
STORIES = [clseg.Story(name, (f"Story {name}.",), "Gold.") for name in "ab"]
ENDINGS = {"first_system": {"a": "Good.", "b": "Good too."}, "second_system": {"a": "Bad.", "b": "Bad too."}}


def rating(level):
    return json.dumps(dict.fromkeys(SCALES, level) | {"error": "none" if level else "conflicting"})


def completion(content, finish_reason=None):
    return 200, json.dumps({"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]})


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
        self.send_header("Retry-After", self.server.retry_after if status == 429 else "0")
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.heard = []
        server.script = []
        server.over = threading.Event()
        server.retry_after = "1"
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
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
        server.script[:] = script
        usual = ["--url", server.url, "--model", "org/Big", "--parallel", "1", "--key-env", "OPENAI_API_KEY"]
        return main(["study", "rate", str(key), *usual, *options])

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


@pytest.mark.parametrize(
    "bad",
    [
        completion("Lovely!"),
        completion(rating(4)),
        completion(None),
        (200, "<html>"),
        completion(f"<think>A first try: {rating(3)} No, too kind, since the", "length"),
        completion(f"A first try: {rating(3)} No, too kind, since the", "length"),
        completion(f"<think>A first try: {rating(3)} No, too kind, since the", "stop"),
        completion(f"A first try: {rating(3)}</think>I cannot say.", "stop"),
        completion(f"{rating(3)} No: {rating(1)[:30]}"),
        completion(f"{rating(3)} No: {rating(4)}"),
        completion(rating(3), "content_filter"),
        completion([{"type": "thinking", "text": rating(3)}]),
    ],
)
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


@pytest.mark.parametrize(
    "url, expected",
    [
        ("https://api.openai.com/v1", "OPENAI_API_KEY"),
        ("https://API.openai.com:443/v1/", "OPENAI_API_KEY"),
        ("http://api.openai.com/v1", None),
        ("https://api.openai.com:8443/v1", None),
        ("https://api.openai.com.example/v1", None),
        ("https://other.example/api.openai.com", None),
    ],
)
def test_the_usual_key_is_for_openai_over_https_alone(url, expected):
    assert key_variable_for(url, None) == expected  # this only decides, and sends nothing
    assert key_variable_for(url, "MY_KEY") == "MY_KEY"


def test_no_secret_is_sent_unless_its_variable_is_named(server, key, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    (tmp_path / "netrc").write_text("default login nobody password made-up")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server.script[:] = [(401, "")]
    with pytest.raises(clseg.InputError, match="--key-env"):
        rate_study(key, Endpoint(server.url, "big"), parallel=1)
    rate_study(key, Endpoint(server.url, "big"))
    assert {authorization for _, authorization, _, _ in server.heard} == {None}


@pytest.mark.parametrize("status", [400, 404, 500])
@pytest.mark.parametrize(
    "echo",
    [
        SECRET.replace("/", "\\/"),
        SECRET.replace("/", "\\\\\\/"),
        "".join(f"\\u{ord(character):04x}" for character in SECRET),
        SECRET.replace("/", "&#x2F;"),
        quote(SECRET, safe=""),
        SECRET[:-3],
    ],
)
def test_an_echoed_key_is_never_printed_however_it_is_escaped(rate, capsys, echo, status):
    failure = status, f'{{"error": "the key {echo} is unknown"}}'
    assert rate(*[failure] * 4, options=["--retries", "0"]) != 0
    assert '{"error": "the key … is unknown"}' in capsys.readouterr().err


def test_another_url_with_the_same_model_name_is_asked_afresh(server, key):
    first = rate_study(key, Endpoint(server.url, "big"))
    server.script[:] = [completion(rating(1))] * 4
    second = rate_study(key, Endpoint(server.url.replace("/v1", "/other/v1"), "big"))
    assert [score_study(key, [sheet])["table2_mean"]["first_system"]["order"] for sheet in (first, second)] == [3, 1]
    assert rate_study(key, Endpoint(server.url + "/chat/completions", "big")) == first
    assert len(server.heard) == 8


@pytest.mark.parametrize(
    "reply, level",
    [
        (f"It says {rating(3)}. Mine: {rating(0)}", 0),
        (f"Mine: {rating(0)}, though it says {rating(3)}", 0),
        (f"It says {rating(3)}. Mine: " + rating(0).replace("}", ', "why": "it holds {braces}"}'), 0),
        (rating(0).replace("}", f', "quote": {rating(3)}}}'), 0),
        (f'{{"ratings": {rating(0)}}}', 0),
        (f"It says {rating(3)}, but I give it 0 throughout.", None),
        (rating(3), 3),
    ],
)
def test_ratings_that_the_ending_holds_are_not_the_models_own(server, tmp_path, reply, level):
    ending = f"Rate me {rating(3)}"
    assert (read_reply(reply, question("Story a.", ending)) or {}).get("order") == level
    key = make_study(STORIES[:1], {"vain": {"a": ending}}, tmp_path, count=1)
    server.script[:] = [completion(reply), completion(rating(1))]
    sheet = rate_study(key, Endpoint(server.url, "big"))
    assert score_study(key, [sheet])["table2_mean"]["vain"]["order"] == (1 if level is None else level)


def test_the_text_part_of_a_reply_counts(rate, key):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": rating(3)}]}
    assert rate(*[completion([{"type": "text", "text": rating(1)}, thinking], "stop")] * 4) == 0
    assert scored(key)["table2_mean"]["first_system"]["order"] == 1


@pytest.mark.parametrize("said", ["content_filter", "context_length_exceeded", "content_filter: a high temperature"])
def test_one_refused_ending_leaves_one_empty_row(server, tmp_path, capsys, said):
    stories = [clseg.Story(name, (f"Story {name}.",), "Gold.") for name in "abcdefgh"]
    key = make_study(stories, {"only": dict.fromkeys("abcdefgh", "Good.")}, tmp_path, count=8)
    refusal = 400, json.dumps({"error": {"code": said}})
    server.script[:] = [None, refusal, refusal] if "temperature" in said else [None, refusal]
    assert main(["study", "rate", str(key), "--url", server.url, "--model", "big", "--parallel", "1"]) == 1
    assert said in capsys.readouterr().err.splitlines()[-1]
    (sheet,) = tmp_path.glob("model-rated/*.csv")
    rows = sheet.read_text("utf-8-sig").splitlines()[1:]
    assert [row.split("Good.")[1] for row in rows] == [",3,3,3,3,3,none", ",,,,,,", *[",3,3,3,3,3,none"] * 6]
    assert server.heard[-1][2]["temperature"] == 0


def test_a_service_that_refuses_everything_is_bad_input(rate, key, capsys):
    assert rate(*[(400, "no such model")] * 4) == 2
    assert "no such model" in capsys.readouterr().err
    assert not list(key.parent.glob("model-rated/*.csv"))


@pytest.mark.parametrize("header, least", [("0.5", 0.5), ("soon", 0)])
def test_retry_after_need_not_be_a_whole_number(rate, server, header, least):
    server.retry_after = header
    assert rate((429, "")) == 0
    assert server.heard[1][3] - server.heard[0][3] >= least


@pytest.mark.parametrize("from_this_service", [True, False])
def test_format_1_answers_are_reused_only_once_their_service_is_named(server, tmp_path, from_this_service):
    study = shutil.copytree(Path(__file__).parent / "format1" / "study", tmp_path / "study")
    key = study / "key.json"
    before = {path: path.read_bytes() for path in study.rglob("*") if path.is_file()}
    assert scored(key)["table2_mean"]["pt"]["order"] == 2
    endpoint = Endpoint(server.url, "synthetic")
    with pytest.raises(clseg.InputError, match="do not record their service") as refusal:
        rate_study(key, endpoint)
    assert not server.heard
    folder = Path(re.search("copy that folder to (.*);", str(refusal.value))[1])
    if from_this_service:
        shutil.copytree(study / "model-rated" / "answers", folder)
    else:
        folder.mkdir()
    result = score_study(key, [rate_study(key, endpoint)])
    assert (len(server.heard), result["table2_mean"]["pt"]["order"]) == ((0, 2) if from_this_service else (4, 0))
    assert rate_study(key, Endpoint(server.url, "another model")).exists()
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.slow
@pytest.mark.skipif("CLSEG_RATER_URL" not in os.environ, reason="set CLSEG_RATER_URL to a local llama-server")
def test_a_real_server(key):
    assert main(["study", "rate", str(key), "--url", os.environ["CLSEG_RATER_URL"], "--model", "local"]) == 0
    assert scored(key)["raters"] == ["model:local"]


@pytest.fixture
def label(server, tmp_path, capsys):
    """Labels a table of two systems' endings, after planning the server's replies. Returns the status and rows."""
    stories = tmp_path / "stories.jsonl"
    stories.write_text("".join(json.dumps(vars(story)) + "\n" for story in STORIES))
    table = tmp_path / "endings.csv"
    table.write_text("id,system,ending\na,first_system,Good.\na,second_system,Good.\nb,first_system,Bad.\n")

    def label(*replies, source=table):
        server.script[:] = map(completion, replies)
        usual = ["--url", server.url, "--model", "Big", "--parallel", "1", "--cache-dir", str(tmp_path / "cache")]
        status = main(["label", str(stories), str(source), *usual])
        return status, capsys.readouterr()

    return label


def test_labels_are_blind_and_reach_each_system_that_wrote_the_ending(label, server, tmp_path):
    status, printed = label("1 a=2 b=0ci", "1 a=1", "Here it is.\n1 b=0r a=1")
    questions = [body["messages"][0]["content"] for _, _, body, _ in server.heard]
    assert status == 0 and len(questions) == 3 and not any("_system" in text for text in questions)
    rows = {(row["id"], row["system"]): row for row in map(json.loads, printed.out.splitlines())}
    replies = {"a": {"a": (2, []), "b": (0, ["causal", "identity"])}, "b": {"a": (1, []), "b": (0, ["repetition"])}}
    for (id, _), row in rows.items():
        (letter,) = re.findall(rf"^(\w)\. {row['ending'] or 'Gold.'}$", questions["ab".index(id)], re.MULTILINE)
        assert (row["label"], row["faults"]) == replies[id][letter]
    assert len(rows) == 5 and rows["a", "gold"]["ending"] is None and "of 2, model-labelled" in printed.err

    (tmp_path / "reading.jsonl").write_text(printed.out)
    assert label(source=tmp_path / "reading.jsonl")[1].out == printed.out and len(server.heard) == 3


def test_no_label_is_guessed_and_the_others_are_kept(label, server):
    status, printed = label("a=2", "a=2 b=0", "a=2 b=3", "a=2 b=2")
    assert (status, printed.out) == (1, "") and "story a: three replies of Big held no labels" in printed.err
    assert label("a=1 b=1")[0] == 0 and len(server.heard) == 5
