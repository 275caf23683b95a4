"""Files that could be misread in silence: each gives the right story, or one line that says why not."""

import json
import re
import textwrap
import tracemalloc
import zipfile

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clseg import InputError, Story, read_stories
from clseg.data.story import CAKE
from clseg.data.tables import read_text
from clseg.data.text import unpacked
from clseg.report.study import SCALES, make_study, score_study
from clseg.reward.ratings import read_rated

CONTEXT, ENDING, WRONG = ("A dog ran.", "It got lost."), "It came home.", "It flew away."
PROMPT = " ".join(CONTEXT)
WHOLE = f"{PROMPT} {ENDING}"
RIGHT = [(CONTEXT, ENDING)]


def texts(source, *columns, **options):
    return [(story.context, story.ending) for story in read_stories(source, *columns, **options)]


def refused(source, message):
    with pytest.raises(InputError, match=message) as caught:
        read_stories(source)
    assert "\n" not in str(caught.value)


@pytest.fixture
def file(tmp_path):
    def save(name, text):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return save


@pytest.fixture(params=["a.csv", "a.jsonl", "a.json", "printed.csv", "a.xlsx", "a.parquet"])
def table(request, tmp_path):
    """Saves one record, in each of the ways that a table is saved."""

    def save(**record):
        path = tmp_path / request.param
        if path.name == "printed.csv":
            datasets.Dataset.from_list([record]).to_csv(path)
        elif path.suffix in {".json", ".jsonl"}:
            path.write_text(json.dumps(record))
        else:
            method = {".csv": "to_csv", ".xlsx": "to_excel", ".parquet": "to_parquet"}[path.suffix]
            getattr(pd.DataFrame([record]), method)(path, index=False)
        return path

    return save


@pytest.mark.parametrize("name", ["source", "src", "input", "prompt", "post", "context", "s1"])
@pytest.mark.parametrize(
    "value", ["forum", "dog", "https://example.org/a", "Write a story about a dog.", "A dog ran.", ""]
)
def test_metadata_is_not_the_context(file, name, value):
    path = file("a.csv", f"id,story,ending,{name}\n1,{PROMPT},{ENDING},{value}\n")
    refused(path, "a.csv, line 2: .*--columns story=story")
    assert texts(path, "story=story") == RIGHT


@pytest.mark.parametrize(
    "name, value",
    [("target", "children"), ("output", "1"), ("reference", "Grimm (1812). Tales."), ("response", "liked it a lot")],
)
def test_metadata_is_not_the_ending(file, name, value):
    path = file("a.csv", f"text,{name}\n{WHOLE},{value}\n")
    refused(path, f"a.csv, line 2: '{name}' may not be the ending.*--columns")
    assert texts(path, "story=text") == texts(path, "ending=") == RIGHT
    assert read_stories(path, f"ending={name}")[0].ending == value


@pytest.mark.parametrize(
    "record",
    [
        {"story": WHOLE, "text": "Some notes."},
        {"story": WHOLE, "prompt": CONTEXT[0]},
        {"body": WHOLE, "source": "forum"},
        {"context": PROMPT, "target": 1},
        {"chosen": WHOLE, "rejected": WRONG},
    ],
)
def test_other_unclear_columns_are_refused(table, record):
    refused(table(**record), r"(line|row) \d: .*--columns")


@pytest.mark.parametrize(
    "record",
    [
        {"source": PROMPT, "target": ENDING},
        {"source": PROMPT, "target": WHOLE},
        {"story": PROMPT, "target": ENDING},
        {"story": WHOLE, "reference": ENDING},
        {"input": PROMPT, "output": ENDING, "text": f"### Input: {PROMPT} ### Output: {ENDING}"},
        {"context": PROMPT, "ending": ENDING, "story": "The Lost Dog"},
        {"context": PROMPT, "ending": ENDING, "text": "Checked twice."},
        {"story": WHOLE, "negative_score": 0.5, "rejected": False},
        {"story": WHOLE, "notes": [{"by": "Ana"}]},
    ],
)
def test_clear_columns_are_read(table, record):
    (story,) = read_stories(table(**record))
    assert (story.context, story.ending, story.negatives) == (CONTEXT, ENDING, {})


def test_a_story_that_holds_its_ending_of_two_sentences():
    assert texts([{"story": f"{WHOLE} It slept.", "ending": f"{ENDING} It slept."}]) == [
        (CONTEXT, f"{ENDING} It slept.")
    ]


@pytest.mark.parametrize(
    "cell",
    [
        "['A dog ran.' 'It got lost.']",
        "['A dog ran.'\r\n \"It got lost.\" None nan]",
        "('A dog ran.', 'It got lost.')",
        "array(['A dog ran.', 'It got lost.'],\n      dtype='<U12')",
        "[np.str_('A dog ran.'), np.str_('It got lost.')]",
        "[['A dog ran.' 'It got lost.']]",
        'c("A dog ran.", "It got lost.")',
        '{"A dog ran.","It got lost."}',
        '["A dog ran. It got lost."]',
    ],
)
def test_printed_lists(cell):
    assert texts([{"context": cell, "ending": str([ENDING])}]) == RIGHT


def test_lists_however_they_are_saved(table):
    (story,) = read_stories(table(id="cake", context=list(CAKE.context), ending=CAKE.ending, wrong=[WRONG, ENDING]))
    assert story == Story("cake", CAKE.context, CAKE.ending, {"wrong1": WRONG, "wrong2": ENDING})


@given(st.lists(st.text("a '\"\\\n,[]):é", max_size=30), min_size=1, max_size=6))
def test_any_printed_list_comes_back(items):
    for printed in (
        str(items),
        str(tuple(items)),
        json.dumps(items),
        str(np.array(items, object)),
        repr(np.array(items)),
    ):
        assert unpacked("line 1", "story", printed) == items


@pytest.mark.parametrize("text", ["[MALE] ran to [PLACE]", '("Oh no.") It ran.', '"Run," "Now."', '("Oh no.")'])
def test_prose_in_brackets_stays_prose(text):
    assert texts([{"context": PROMPT, "ending": text}]) == [(CONTEXT, text)]


@pytest.mark.parametrize(
    "cell, message",
    [
        ("['A.' 'B.' ... 'Z.']", "cut short"),
        ("['A dog ran.', 'It got", "cut short"),
        ('[{"role": "user", "content": "A', "cut short"),
        ('["It came home.", "It slept."]', "should be text, not a list"),
        ('{"score": 1}', "should be text, not a dict"),
        ('[{"role": "user", "content": [{"type": "image"}]}]', "other than text"),
        ('[{"role": "tool", "content": "A."}]', "from 'tool'"),
        ('[{"role": "user", "content": "A cat sat."}, {"role": "assistant", "content": "B."}]', "another context"),
    ],
)
def test_cells_that_cannot_be_an_ending(cell, message):
    refused([{"context": PROMPT, "ending": cell}], f"row 1: .*{message}")


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
@pytest.mark.parametrize("items", [[WHOLE], [PROMPT, ENDING], [*CONTEXT, ENDING]])
def test_list_items_of_several_sentences(file, name, items):
    assert texts(file(name, json.dumps(items))) == RIGHT


def test_a_list_of_sentences_keeps_its_own_cuts():
    sentences = [*CAKE.context, "She ran. Fast."]
    assert texts([sentences]) == [(CAKE.context, "She ran. Fast.")]


CHATS = {
    "plain": lambda role, text: {"role": role, "content": text},
    "sharegpt": lambda role, text: {"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text},
    "parts": lambda role, text: {"role": role, "content": [{"type": "text", "text": text}]},
}


@pytest.mark.parametrize("form", CHATS)
def test_chats(table, form):
    say = CHATS[form]
    asked = [say("system", "End the story."), say("user", PROMPT)]
    good, bad = [say("assistant", ENDING)], [say("assistant", WRONG)]
    for record in [
        {"messages": asked + good},
        {"conversations": asked + good},
        {"story": [say("user", WHOLE)]},
        {"prompt": asked, "completion": good},
        {"prompt": PROMPT, "messages": asked + good},
        {"prompt": asked, "chosen": good, "rejected": bad},
        {"prompt": PROMPT, "chosen": asked + good, "rejected": asked + bad, "messages": asked + good},
        {"chosen": asked + good, "rejected": asked + bad},
        {"prompt": PROMPT, "chosen": WHOLE, "rejected": f"{PROMPT} {WRONG}"},
    ]:
        (story,) = read_stories(table(**record))
        assert (story.context, story.ending) == (CONTEXT, ENDING), record
        assert story.negatives == ({"rejected": WRONG} if "rejected" in record else {}), record


def test_a_bare_chat_is_one_story_and_its_reply_stays_whole(file):
    chat = [CHATS["plain"]("user", PROMPT), CHATS["plain"]("assistant", f"{ENDING} It slept.")]
    assert texts(file("a.jsonl", json.dumps(chat))) == [(CONTEXT, f"{ENDING} It slept.")]


@pytest.mark.parametrize("width", [30, 50, 72, 80, 120])
@pytest.mark.parametrize("change", [str, str.lower])
def test_wrapped_paragraphs(file, stories, width, change):
    whole = [change(f"{story.prompt} {story.ending}") for story in stories]
    wrapped = [textwrap.fill(text, width) for text in whole]
    assert read_stories(file("a.txt", "\n\n".join(wrapped))) == read_stories(file("b.txt", "\n".join(whole)))
    with pytest.raises(InputError, match=r"c.txt, line \d: the line stops inside a sentence"):
        read_stories(file("c.txt", "\n".join(wrapped)), contexts_only=True)


def test_other_layouts_of_text(file):
    wrapped = textwrap.fill(f"{CAKE.prompt} {CAKE.ending}", 72)
    refused(file("a.txt", f"Cake\n{wrapped}\n\nCake\n{wrapped}"), "line 1: this could be a title")
    refused(file("a.txt", f"{WHOLE}\n{WHOLE}\n\n{WHOLE}\n{WHOLE}"), "line 1: a story could be a line or a paragraph")
    assert texts(file("a.txt", f"{WHOLE}\n\n{WHOLE}\n{WHOLE}")) == RIGHT * 3
    assert texts(file("a.txt", f"{WHOLE[:-1]}\n" * 3)) == [(CONTEXT, ENDING[:-1])] * 3
    assert texts(file("a.txt", f"{WHOLE[:-1]}\n{WHOLE}")) == [(CONTEXT, ENDING[:-1]), *RIGHT]


@pytest.mark.parametrize("separator", ["<|endoftext|>", "</s>", "<EOS>", "---", "* * *", "=====", "[SEP]", "%"])
@pytest.mark.parametrize("gap", ["\n", "\n\n"])
def test_separator_lines_divide_stories(file, separator, gap):
    story = gap.join([CONTEXT[0], f"{CONTEXT[1]} {ENDING}"])
    for pieces in [story, separator, story], [separator, story, separator, separator, story, separator]:
        assert texts(file("a.txt", gap.join(pieces))) == RIGHT * 2


def test_other_uses_of_separators(file):
    assert texts(file("a.txt", f"<s>{WHOLE}</s>\n<s>{WHOLE}</s>")) == RIGHT * 2
    assert texts(file("a.txt", f"{WHOLE}<|endoftext|>{WHOLE}")) == RIGHT * 2
    refused(file("a.txt", f"{WHOLE}\n{WHOLE}\n---"), "line 3: this separator has no story on one side")
    refused(file("a.txt", f"Dog\n{WHOLE}\n---\nDog\n{WHOLE}"), "line 1: this could be a title")
    refused(file("a.txt", "<|endoftext|>"), "holds no stories")


@pytest.mark.parametrize("gap", ["\n", "\n\n"])
def test_an_essay_gets_a_notice_whose_advice_works(file, stories, capsys, gap):
    paragraphs = [f"{story.prompt} {story.ending}" for story in stories[:6]]
    assert len(read_stories(file("essay.txt", gap.join(paragraphs)))) == 6
    said = capsys.readouterr().err
    assert "read as 6 stories" in said and said.endswith("the line <|endoftext|>\n")
    (essay,) = read_stories(file("essay.txt", gap.join([*paragraphs, "<|endoftext|>"])))
    assert f"{essay.prompt} {essay.ending}" == " ".join(paragraphs) and not capsys.readouterr().err


@pytest.mark.parametrize(
    "ratings, scale, expected",
    [
        ([0, 1], None, "from 0 to 1, .*--scale"),
        ([0.1, 0.9], None, "--scale"),
        ([1, 2], None, "--scale"),
        ([1, 5], None, "line 3: .*--scale"),
        ([0, 1], (0, 1), [0, 2]),
        ([0, 1], (0, 2), [0, 1]),
        ([0, 1, 2], None, [0, 1, 2]),
        ([1, 4.5], (5, 1), [2, 0.25]),
    ],
)
def test_a_scale_is_shown_or_named(file, ratings, scale, expected):
    path = file("a.csv", "context,ending,rating\n" + "".join(f"A.,B{n}.,{r}\n" for n, r in enumerate(ratings)))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_rated(path, scale)
    else:
        assert [each.rating for each in read_rated(path, scale)] == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"ending": "She smiled \ud83d"},
        {"id": "\udc00"},
        {"context": ["A.", "\ud83d"]},
        {"context": r"['A.', '\ud83d']"},
        {"negatives": {"so": "No \ud83d"}},
        {"negatives": {"\ud83d": WRONG}},
        {"ending": [{"role": "assistant", "content": "\ud83d"}]},
    ],
    ids=ascii,
)
def test_half_a_character_is_refused(file, fields):
    refused(
        file("a.jsonl", json.dumps({"context": PROMPT, "ending": ENDING} | fields)), "line 1: .*half of a character"
    )


def test_huge_numbers_and_unread_faults(file):
    digits = "9" * 5000
    line = f'{{"id": {digits}, "story": "{WHOLE}", "title": "\\ud83d", "s{digits}": 1e{digits}}}'
    for source in (
        file("a.jsonl", line),
        file("a.csv", f"id,story\n{digits},{WHOLE}"),
        [{"id": 10**5000 - 1, "story": WHOLE}],
    ):
        assert read_stories(source) == [Story(digits, CONTEXT, ENDING)]
    refused([{"story": "[" * 5000 + "'A.'" + "]" * 5000}], "row 1: ")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("text", ["Zoë ran. He fell.\n", "It was the first of many workouts€.", "Mara’s café"])
def test_short_texts_in_each_encoding(tmp_path, encoding, text):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a.txt") == text


@pytest.fixture
def book():
    book = openpyxl.Workbook()
    book.active.append(["id", "context", "ending", "words"])
    book.active.append([1, PROMPT, ENDING, "=LEN(B2)"])
    return book


def stored(book, folder, old="", new=""):
    """The saved workbook, with a pattern replaced in its first sheet's XML."""
    book.save(folder / "plain.xlsx")
    with zipfile.ZipFile(folder / "plain.xlsx") as source, zipfile.ZipFile(folder / "a.xlsx", "w") as target:
        for name in source.namelist():
            text, count = re.subn(old, new, source.read(name).decode()) if "sheet1" in name else (source.read(name), 1)
            assert count
            target.writestr(name, text)
    return folder / "a.xlsx"


@pytest.mark.parametrize(
    "old, new",
    [
        ('<dimension ref="[^"]*"', '<dimension ref="A1"'),
        ('<dimension ref="[^"]*"', '<dimension ref="A1:XFD1048576"'),
        pytest.param(
            "</sheetData>", '<row r="1048576"><c r="Z1048576" s="0"/></row></sheetData>', marks=pytest.mark.slow
        ),
        ("</sheetData>", '</sheetData><mergeCells><mergeCell ref="A9:Z1048576"/></mergeCells>'),
        pytest.param(r'r="([A-D]?)2"', r'r="\g<1>1000000"', marks=pytest.mark.slow),
        ("<v>1</v>", "<v>1.0</v>"),
    ],
)
def test_sparse_and_misdescribed_workbooks(book, tmp_path, old, new):
    path = stored(book, tmp_path, old, new)
    tracemalloc.start()
    stories, (_, peak) = read_stories(path), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert stories == [Story("1", CONTEXT, ENDING)] and peak < 20e6


def test_workbook_cells_without_a_value(book, tmp_path):
    refused(stored(book, tmp_path, "<v>1</v>", f"<v>{'9' * 5000}</v>"), "a.xlsx: not an xlsx workbook that can be read")
    book.active["C2"] = "#REF!"
    refused(stored(book, tmp_path), "a.xlsx, line 2: 'ending' holds the spreadsheet error #REF!")
    book.active["C2"] = "=E2"
    refused(stored(book, tmp_path), "a.xlsx, line 2: 'ending' is a formula with no saved value")
    refused(stored(book, tmp_path, '<c r="C2".*?</c>', '<c r="C2"><f>E2</f><v>0</v></c>'), "no saved value")
    cached = '<c r="C2" t="str"><f>E2</f><v>It came_x000D_ home.</v></c>'
    assert texts(stored(book, tmp_path, '<c r="C2".*?</c>', cached)) == RIGHT


def test_hidden_sheets(book, tmp_path, capsys):
    draft = book.copy_worksheet(book.active)
    draft["C2"], draft.title, draft.sheet_state = WRONG, "draft", "hidden"
    assert texts(stored(book, tmp_path)) == RIGHT and "draft is hidden" in capsys.readouterr().err
    book.active["B1"] = "opening"
    refused(stored(book, tmp_path), "only the hidden sheet draft .*--columns")


@pytest.mark.parametrize(
    "written, read",
    [
        (["1.0", "2,00", "3E+00", "007", "1e5", "1.000"], ["1", "2", "3", "007", "1e5", "1.000"]),
        (["1.0", "1.1", "1.10"], ["1.0", "1.1", "1.10"]),
    ],
)
def test_whole_numbers_as_ids(file, written, read):
    path = file("a.csv", "id;story\n" + "".join(f"{name};{WHOLE}\n" for name in written))
    assert [story.id for story in read_stories(path)] == read


def test_a_rating_sheet_saved_with_decimals(tmp_path):
    key = make_study([CAKE], {"a": {"cake": ENDING}, "b": {"cake": WRONG}}, tmp_path, count=1, raters=1)
    path = tmp_path / "raters" / "rater1.csv"
    sheet = pd.read_csv(path).assign(**dict.fromkeys(SCALES, [3, 1]))
    sheet.to_csv(path, index=False)
    expected = score_study(key, [path])
    sheet.astype(dict.fromkeys(["format", *SCALES], float)).to_csv(path, index=False)
    assert "1.0,study" in path.read_text() and score_study(key, [path]) == expected
    for version, message in (2.0, "has format 2, .*upgrade clseg"), ("", "line 2: format must be 1"):
        sheet.assign(format=version).to_csv(path, index=False)
        with pytest.raises(InputError, match=message):
            score_study(key, [path])


def test_tables_in_python():
    columns = {"id": [1.0, 2.0], "context": [np.array(CONTEXT), CONTEXT], "ending": [ENDING, np.nan]}
    expected = [Story("1", CONTEXT, ENDING), Story("2", CONTEXT)]
    frame = pd.DataFrame(columns)
    dataset = datasets.Dataset.from_dict({"id": [1, 2], "context": [CONTEXT] * 2, "ending": [ENDING, None]})
    frames = [frame, frame.set_index("id"), frame.convert_dtypes(), frame.reindex([0, 9, 1]), {"train": frame}]
    for source in *frames, frame.to_dict("records"), columns, dataset, dataset.with_format("numpy"), dataset[:]:
        assert read_stories(source) == expected
    refused(pd.concat([frame, frame.ending], axis=1), "two columns are called 'ending'")
    refused(7, "expected a path, a table or a list")
    refused({"context": PROMPT, "ending": ENDING}, "put a single record in a list")


def test_stories_pass_through_unchanged():
    given_as = [Story("1.0", ("A  dog. It ran. ",), " Yes."), CAKE]
    assert read_stories(given_as) == read_stories(tuple(given_as)) == read_stories(iter(given_as)) == given_as
