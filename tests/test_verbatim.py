"""Line breaks, indentation and turns reach the model as they were written."""

import csv
import gzip
import json

import pytest

import clseg
from clseg.basics import write_jsonl
from clseg.data.readers import read_finished
from clseg.engine.tokens import as_chat, prompt_tokens, story_tokens

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
CODE = {"prompt": "# Add.  Twice.\ndef add(a, b):\n", "chosen": "    return a + b", "rejected": "\treturn a + b\n"}
CHATS = [
    [("system", "Rules:\n1. Be brief.\n"), ("user", "Fix this.\n\n  x =  1"), ("assistant", "```\nx = 1\n```")],
    [("user", "Hi.  There."), ("assistant", "- a\n- b"), ("user", "More?"), ("assistant", "    indented")],
    [("user", "One."), ("user", "Two."), ("system", "Later rules."), ("user", "Three."), ("assistant", "Yes.")],
    [("system", "Be kind."), ("user", "Hello. Who is it?"), ("assistant", "Me.")],
]


def messages(turns):
    return [{"role": role, "content": text} for role, text in turns]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.jsonl.gz", "a.CSV.GZ"])
def test_code_keeps_its_white_space_from_the_file_to_the_tokens(name, tiny, tmp_path):
    with (gzip.open if name.lower().endswith("gz") else open)(tmp_path / name, "wt", newline="") as file:
        if "csv" in name.lower():
            csv.writer(file).writerows([CODE, [text.replace("\n", "\r\n") for text in CODE.values()]])
        else:
            json.dump(CODE, file)
    (story,) = clseg.read_stories(tmp_path / name)
    assert clseg.preference_rows([story]) == [CODE]
    ((context, endings),) = story_tokens(tiny[1], [story], 256)
    assert [context] == prompt_tokens(tiny[1], [story], 256) == [tiny[1].encode(CODE["prompt"])]
    assert [tiny[1].decode(ending[:-1]) for ending in endings] == [CODE["chosen"], CODE["rejected"]]


@pytest.mark.parametrize("turns", CHATS)
@pytest.mark.parametrize("shape", ["messages", "prompt", "chosen"])
def test_a_chat_reaches_the_model_as_its_template_gives_it(turns, shape, tiny, tmp_path):
    chat = messages(turns)
    row = {"prompt": chat[:-1], "completion": chat[-1:]} if shape == "prompt" else {shape: chat}
    tokenizer = tiny[1]
    tokenizer.chat_template = TEMPLATE
    stories = clseg.read_stories([row])
    write_jsonl(tmp_path / "saved.jsonl", stories)
    for read in stories, clseg.read_stories(tmp_path / "saved.jsonl"):
        ((context, (ending,)),) = story_tokens(as_chat(tokenizer), read, 256)
        assert tokenizer.decode(context + ending) == tokenizer.apply_chat_template(chat, tokenize=False)


def test_stories_are_still_evened_out_and_ids_do_not_depend_on_white_space():
    rows = [{"context": " It rained.  We left.\n", "ending": "The end.\n"}, {"story": "It\nrained. We left.\nThe end."}]
    for row in [*rows, {"prompt": "It rained. We left. ", "completion": " The end."}]:
        (story,) = clseg.read_stories([row])
        assert (story.context, story.ending, story.verbatim) == (("It rained.", "We left."), "The end.", False)
    (verse,) = clseg.read_stories([{"context": "It rained.\nWe left.", "ending": "The end."}])
    assert verse.prompt == "It rained.\nWe left." and verse.id == story.id


OPENING = "\n\nHuman: Name a colour.\n\nAssistant: Red.\n\nHuman: Two more,\nplease.\n\nAssistant:"
GOOD, BAD = "- blue\n- green", "No.\n\nHuman: Why not?\n\nAssistant: No."


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": f"{OPENING} {GOOD}", "rejected": f"{OPENING} {BAD}"},
        {"prompt": OPENING, "chosen": f" {GOOD}", "rejected": f" {BAD}"},
        {"prompt": OPENING.strip(), "chosen": f"{OPENING.strip()} {GOOD}", "rejected": f"{OPENING.strip()} {BAD}"},
    ],
)
def test_transcripts_are_conversations(row):
    (story,) = clseg.read_stories([row])
    assert story.context == ("Name a colour.", "Red.", "Two more,\nplease.")
    assert (story.speakers, story.ending, story.negatives) == (("user", "assistant", "user"), GOOD, {"rejected": BAD})


def test_a_reply_in_json_is_text(tmp_path):
    row = {"prompt": "As JSON: ", "chosen": '{"a": [1]}', "rejected": '{"a": [1'}
    stories = clseg.read_stories([row])
    write_jsonl(tmp_path / "saved.jsonl", stories)
    assert clseg.preference_rows(stories) == [row] and clseg.read_stories(tmp_path / "saved.jsonl") == stories


def test_a_rare_empty_reply_is_left_out_with_a_notice(capsys):
    rows = [{"chosen": f"{OPENING} {'Yes.' * n}", "rejected": f"{OPENING} No."} for n in range(21)]
    assert len(read_finished(rows)) == 20 and "row 1: the chosen reply is empty" in capsys.readouterr().err


def test_a_damaged_or_endless_gzip_file_is_refused(tmp_path, monkeypatch):
    (tmp_path / "cut.jsonl.gz").write_bytes(gzip.compress(json.dumps(CODE).encode())[:-9])
    (tmp_path / "large.txt.gz").write_bytes(gzip.compress(b"a" * 2**22))
    monkeypatch.setattr("clseg.data.tables.MAX_FILE_BYTES", 2**20)
    for name, cause in ("cut.jsonl.gz", "not a whole gzip file"), ("large.txt.gz", "unpacks to more than"):
        with pytest.raises(clseg.InputError, match=cause):
            clseg.read_stories(tmp_path / name)


def test_a_reward_gets_endings_as_they_were_written(tmp_path):
    stories = clseg.read_stories([CODE])
    write_jsonl(tmp_path / "endings.jsonl", [{"ending": "    pass"}])
    for endings in ["    pass"], tmp_path / "endings.jsonl":
        assert clseg.judge(stories, endings, lambda stories, endings: map(len, endings)) == [8]
