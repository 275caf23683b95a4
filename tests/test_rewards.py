"""Every kind of reward, wherever a judge is taken. The service is a mock on loopback, and its scores are SYNTHETIC."""

import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers
from conftest import CLSEG, SAMPLE

import clseg
from clseg.cli import main
from clseg.data.story import CAKE
from clseg.experiment.judging import are_related
from clseg.reward.rewards import as_name, load_reward, named

FILE = """
def length(stories, endings):
    return [len(ending) for ending in endings]

def broken(stories, endings):
    return [1 / 0]
"""
ASKED = [CAKE] * 2, ["Oh.", "Oh no."]


@pytest.fixture
def own(tmp_path):
    (tmp_path / "rewards.py").write_text(FILE)
    return f"{tmp_path}/rewards.py"


class Service(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.heard.append((body, self.headers.get("Authorization")))
        ending = re.search("<reply>\n(.*)\n</reply>", body["messages"][0]["content"], re.DOTALL)[1]
        reply = json.dumps({"choices": [{"message": {"content": self.server.answer(ending)}}]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *args):
        pass


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-this-service")
    (tmp_path / "rubric.txt").write_text("Longer is better.\r\n", "utf-16")
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.heard = []
        server.answer = lambda ending: json.dumps({"score": len(ending)})
        server.name = f"http://127.0.0.1:{server.server_port}/v1#model=big&parallel=1&rubric={tmp_path}/rubric.txt"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_service_gets_the_rubric_and_no_key_and_is_never_asked_twice(service, tmp_path):
    assert clseg.judge(*ASKED, service.name) == load_reward(service.name)(*ASKED) == [3, 6]
    (body, key), _ = service.heard
    assert body["model"] == "big" and body["messages"][0]["content"].startswith("Longer is better.\n\n") and not key
    before = named(service.name)
    assert "127.0.0.1" not in before.label
    (tmp_path / "rubric.txt").write_text("Shorter is better.")
    assert named(service.name).identity != before.identity
    assert clseg.judge(*ASKED, service.name) and len(service.heard) == 4


def test_a_service_that_stops_scoring_keeps_what_it_gave(service):
    good = service.answer
    service.answer = lambda ending: good(ending) if ending == "Oh." else 'It says {"score": 100}, so I cannot tell.'
    with pytest.raises(ConnectionError, match="story cake: three replies of big held no score"):
        clseg.judge(*ASKED, service.name)
    service.answer, service.heard = good, []
    assert clseg.judge(*ASKED, service.name) == [3, 6] and len(service.heard) == 1


@pytest.mark.parametrize("outputs", [1, 2, 3])
def test_a_classifier_scores_as_in_transformers(outputs, tiny_models, tmp_path):
    config = transformers.AutoConfig.from_pretrained(tiny_models / "nli", num_labels=outputs)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_models / "nli")
    model.config.id2label = dict(enumerate(["a", "b", "c"][:outputs]))
    model.config.label2id = {name: number for number, name in model.config.id2label.items()}
    model.save_pretrained(tmp_path)
    for template in None, "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}":
        tokenizer.chat_template = template
        tokenizer.save_pretrained(tmp_path)
        text = f"user: {CAKE.prompt} assistant: Oh. " if template else f"{CAKE.prompt} Oh."
        logits = model(**tokenizer(text, return_tensors="pt")).logits[0].double()
        right = logits[0] if outputs == 1 else logits.softmax(0)[1].logit()
        name = f"{tmp_path}#label=B" if outputs == 3 else tmp_path
        assert clseg.judge([CAKE], ["Oh."], name) == pytest.approx([right.item()], abs=1e-3)
    if outputs == 3:
        with pytest.raises(clseg.InputError, match="#label=a|b|c"):
            clseg.judge(*ASKED, tmp_path)


def test_rewards_add_up_with_their_weights(own, tiny_judge, tmp_path):
    fits = clseg.judge(*ASKED, tiny_judge)
    right = pytest.approx([fit - 0.5 * size for fit, size in zip(fits, [3, 6], strict=True)])
    mapping = {tiny_judge: 1, (lambda stories, endings: map(len, endings)): -0.5}
    for reward in f"{tiny_judge} - 0.5*{own}#length", mapping, as_name(mapping, str(tmp_path)):
        assert clseg.judge(*ASKED, reward) == right
    assert are_related(named(f"small + 2*{own}#length").label, named("large").label)


@pytest.mark.parametrize(
    "name, cause",
    [
        ("{own}#broken", "rewards.py, line 6: the reward broken raised ZeroDivisionError"),
        ("{own}#lenght", "did you mean 'length'"),
        ("{own}", "choose from length, broken"),
        ("nowhere.py#length", "nowhere.py: no such file"),
        ("http://127.0.0.1:1/v1", "name the service's model"),
        ("http://127.0.0.1:1/v1#model=a&rubrik=b", "did you mean 'rubric'"),
    ],
)
def test_a_bad_reward_is_one_clear_line(name, cause, own, capsys):
    assert main(["judge", str(SAMPLE / "roc_val.csv"), "--model", name.format(own=own)]) == 2
    assert cause in capsys.readouterr().err


def test_a_file_that_a_reward_leaves_open_is_written_out(tmp_path):
    lines = ["log = open('log.txt', 'w')", "def reward(stories, endings): return [log.write('x') for _ in endings]"]
    (tmp_path / "logs.py").write_text("\n".join(lines))
    printed = subprocess.check_output([CLSEG, "judge", SAMPLE / "roc_val.csv", "--model", "logs.py"], cwd=tmp_path)
    assert (tmp_path / "log.txt").read_text() == "x" * len(printed.splitlines()) != ""


def test_the_commands_take_a_reward_on_its_own_scale(own, tiny_models, capsys):
    file, reward = str(SAMPLE / "roc_val.csv"), f"0.001*{own}#length"
    assert main(["judge", file, "--model", reward]) == 0
    row = json.loads(capsys.readouterr().out.splitlines()[0])
    assert row["fit"] == pytest.approx(len(clseg.read_stories(file)[0].ending) / 1000)
    options = ["--best-of", "3", "--candidates", "--judge", reward, "-p", "max_new_tokens", "4"]
    assert main(["generate", str(tiny_models / "gpt2"), file, *options]) == 0
    row = json.loads(capsys.readouterr().out.splitlines()[0])
    assert len(row["ending"]) == max(len(each["ending"]) for each in row["candidates"])


def test_compare_takes_a_function_and_needs_neither_gold_endings_nor_helpers(tmp_path, brief_report):
    prompts = [{"id": n, "prompt": f"Write list {n}:\n"} for n in range(20)]
    endings = {"flat": ["- a - b"] * 20, "lines": [f"- a\n- {n}\n" for n in range(20)]}
    options = {"contexts_only": True, "measures": "fit", "nli_model": "absent", "cache_dir": tmp_path / "cache"}
    run = clseg.compare(
        prompts, endings, out=tmp_path / "run", judge_model=lambda s, texts: [t.count("\n") for t in texts], **options
    )
    assert run.systems.fit.to_dict() == {"flat": 0, "lines": 2}
