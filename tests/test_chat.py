"""A real instruction-tuned model, and conversations."""

import json
from datetime import datetime

import pytest
import torch
from test_decoding import ending_by_the_card

import clseg
from clseg.engine.decoding import save_decoding
from clseg.engine.models import save_model
from clseg.engine.packing import encode
from clseg.engine.tokens import as_chat, prompt_tokens
from clseg.experiment.pipeline import Pipeline
from clseg.experiment.presets import load_settings
from clseg.notebook import Experiment
from clseg.settings import Decoding

TURNS = [
    {"role": "system", "content": "Answer briefly."},
    {"role": "user", "content": "My dog ate the cake. What now?"},
    {"role": "assistant", "content": "Is there time to bake another?"},
    {"role": "user", "content": "No."},
]
ROW = {
    "prompt": TURNS,
    "chosen": [{"role": "assistant", "content": "Then buy one. Nobody will mind."}],
    "rejected": [{"role": "assistant", "content": "Bake another."}],
}
# Its end of turn is not its end-of-text, as in Gemma and Llama 3.
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<turn>\n{% endfor %}"
TEMPLATE += "{{ '[assistant]' * add_generation_prompt }}"


@pytest.fixture(scope="module")
def instruct():
    return clseg.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", chat=True)


@pytest.mark.slow
def test_the_loss_and_the_reply_are_those_of_plain_transformers(instruct):
    model, tokenizer = instruct
    prompt = tokenizer.apply_chat_template(TURNS, add_generation_prompt=True, return_tensors="pt").to(model.device)
    count, end = prompt["input_ids"].shape[1], tokenizer.convert_tokens_to_ids("<|im_end|>")

    def p(reply):
        ids = tokenizer.apply_chat_template(TURNS + reply)["input_ids"]
        ids = ids[: ids.index(end, count) + 1]
        return (
            model(torch.tensor([ids], device=model.device))
            .logits[0, count - 1 : -1]
            .softmax(-1)[range(len(ids) - count), ids[count:]]
        )

    expected = -p(ROW["chosen"]).log().mean() - (-p(ROW["rejected"])).log1p().mean()
    assert clseg.scl_loss(*instruct, [ROW]).item() == pytest.approx(expected.item(), rel=1e-4)
    written = model.generate(**prompt, max_new_tokens=20, do_sample=False)[0, count:]
    assert clseg.generate(*instruct, [ROW], stop="eos", max_new_tokens=20) == [
        tokenizer.decode(written, skip_special_tokens=True).strip()
    ]


@pytest.mark.slow
def test_a_long_conversation_keeps_the_head_of_its_template(instruct):
    tokenizer, story = instruct[1], clseg.Story("long", ("It rained.",) * 50, "We left.")
    with pytest.warns(UserWarning, match="cut the oldest"):
        text = tokenizer.decode(encode(tokenizer, [story], 64)[0].context)
    assert text.startswith("<|im_start|>system") and text.endswith("rained.<|im_end|>\n<|im_start|>assistant\n")


@pytest.fixture
def chatty(tiny, tmp_path):
    model, tokenizer = tiny
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    save_model(model, tokenizer, tmp_path / "chatty")
    return tmp_path / "chatty"


def test_the_end_of_turn_is_learnt_and_stops_the_reply(chatty):
    model, tokenizer = clseg.load_model(chatty)
    (encoded,) = encode(as_chat(tokenizer), clseg.read_stories([ROW]), 256)
    assert tokenizer.decode(encoded.endings[0]) == "Then buy one. Nobody will mind.<turn>"
    clseg.train(model, tokenizer, [ROW], epochs=60, lr=2e-2)
    assert clseg.generate(model, tokenizer, [ROW], stop="eos") == ["Then buy one. Nobody will mind."]


def template(prompt, finished):
    """A template that puts `prompt` after an open turn's header, and `finished` between a header and its reply."""
    turns = "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}" + finished + "{% endif %}"
    return turns + "{{ m.content }}<turn>{% endfor %}{% if add_generation_prompt %}[assistant]" + prompt + "{% endif %}"


CLOSED = "<think>\n\n</think>\n\n"
IF_ASKED = "{% if enable_thinking is false %}{{ " + repr(CLOSED) + " }}{% endif %}"
TEMPLATES = {
    "always opens a thought": (template("{{ '<think>\n' }}", CLOSED), CLOSED),
    "closes it if asked": (template(IF_ASKED, CLOSED), CLOSED),
    "closes both if asked": (template(IF_ASKED, IF_ASKED), CLOSED),
    "closes only the prompt's": (template(IF_ASKED, ""), CLOSED),
    "opens one and keeps none": (template("{{ '<think>\n' }}", ""), CLOSED),
    "names a channel": (template("", "[final]"), "[final]"),
    "ends in a space": (template(": ", ": "), ":"),
}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_training_and_writing_see_one_prompt_with_thinking_closed(chatty, kind):
    _, tokenizer = clseg.load_model(chatty, chat=True)
    tokenizer.chat_template, tail = TEMPLATES[kind]
    stories = clseg.read_stories([ROW])
    (encoded,) = encode(tokenizer, stories, 256)
    assert [encoded.context] == prompt_tokens(tokenizer, stories, 256)
    assert tokenizer.decode(encoded.context).endswith("No.<turn>[assistant]" + tail)
    assert tokenizer.decode(encoded.endings[0]).lstrip(" ") == "Then buy one. Nobody will mind.<turn>"


def test_a_thinking_model_writes_what_it_knows_by_heart_and_so_does_its_card(chatty, tmp_path, monkeypatch):
    model, tokenizer = clseg.load_model(chatty, chat=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tokenizer.chat_template = "{{ strftime_now('%Y') }}" + TEMPLATES["always opens a thought"][0]
    clseg.train(model, tokenizer, [ROW], epochs=60, lr=2e-2)
    assert clseg.generate(model, tokenizer, [ROW], stop="eos") == ["Then buy one. Nobody will mind."]
    save_model(model, tokenizer, tmp_path / "saved")
    usage = save_decoding(tmp_path / "saved", tokenizer, Decoding(stop="eos"))
    monkeypatch.chdir(tmp_path / "saved")
    assert ending_by_the_card(usage)(TURNS) == "Then buy one. Nobody will mind."


def test_a_template_that_prints_the_date_gives_the_same_tokens_tomorrow(chatty, monkeypatch):
    _, tokenizer = clseg.load_model(chatty, chat=True)
    tokenizer.chat_template = "{{ strftime_now('%d %B %Y') }}" + TEMPLATE
    stories = clseg.read_stories([ROW])
    today = encode(tokenizer, stories, 256), prompt_tokens(tokenizer, stories, 256)

    class Later(datetime):
        @classmethod
        def now(cls):
            return cls(2099, 5, 6)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Later)
    assert tokenizer.apply_chat_template(TURNS, tokenize=False).startswith("06 May 2099")
    assert (encode(tokenizer, stories, 256), prompt_tokens(tokenizer, stories, 256)) == today


@pytest.mark.slow
def test_conversational_rows_go_from_a_file_to_a_chat_model(quick, chatty, tmp_path, recwarn):
    rows = [ROW | {"prompt": [*TURNS[:3], {"role": "user", "content": f"No, it is {n} o'clock."}]} for n in range(20)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    quick |= {"model": chatty, "stories": tmp_path / "rows.jsonl", "systems": "own", "stop": "eos"}
    Experiment("sample", tmp_path / "run", **quick, chat=True).report()
    run = clseg.Run(tmp_path / "run")
    assert run.metrics["negatives"]["own"]["used"] == 16
    assert not any("set chat to true" in str(warning.message) for warning in recwarn)
    again = clseg.read_stories(run.path / "stories.jsonl")
    assert (again[0].system, again[0].speakers) == ("Answer briefly.", ("user", "user", "assistant", "user"))
    model = clseg.load_model(run.path / "models" / "own")  # which remembers that it is a chat model
    assert model[1].decode(encode(model[1], again, 256)[0].context).startswith("[system]Answer briefly.<turn>")
    assert clseg.generate(*model, again, stop="eos", max_new_tokens=6) == list(run.endings("own").values())
    with pytest.warns(UserWarning, match="set chat to true"):
        plain = Experiment("sample", tmp_path / "plain", **quick).pipeline
    assert plain.models[0].key != Pipeline(load_settings("sample", **quick, chat=True)).models[0].key
