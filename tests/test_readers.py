"""Users' files: every form gives the same stories, and what is unclear gets a message."""

import csv
import io
import json
import shutil

import datasets
import pandas as pd
import pytest
from conftest import SAMPLE
from hypothesis import given
from hypothesis import strategies as st

import clseg
from clseg.data import tables
from clseg.data.corpora import HeldOut, read_sst2, read_timetravel
from clseg.data.readers import read_cloze, read_split
from clseg.data.text import split_sentences

HEADER = ["id", "sentence1", "sentence2", "sentence3"]
ROWS = [
    ["007", "Zoë paid $3.50, then left.", 'She said "no"; he didn’t.', "The café shut."],
    ["NA", "null", "None", "NaN"],
]
EXPECTED = [clseg.Story(row[0], tuple(row[1:3]), row[3]) for row in ROWS]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def delimited(rows, **options):
    out = io.StringIO()
    csv.writer(out, **options).writerows(rows)
    return out.getvalue()


def saved(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_untidy_tables(tmp_path, encoding, delimiter, line_end):
    rows = [["My stories"], [], [" ID ", "Sentence 1", "SENTENCE_2", "sentence3"], ROWS[0], [""] * 4, [], ROWS[1], []]
    path = saved(tmp_path, "a.csv", delimited(rows, delimiter=delimiter, lineterminator=line_end), encoding)
    assert clseg.read_stories(path) == EXPECTED


WRITERS = {
    "a.xlsx": lambda path: pd.DataFrame(RECORDS).to_excel(path, index=False, startrow=2),
    "a.parquet": lambda path: pd.DataFrame(RECORDS).to_parquet(path),
    "indexed.csv": lambda path: pd.DataFrame(RECORDS).to_csv(path),
    "table.txt": lambda path: pd.DataFrame(RECORDS).to_csv(path, sep="\t", index=False),
    "a.json": lambda path: path.write_text(json.dumps(RECORDS, indent=2)),
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 1, "data": RECORDS})),
    "a.jsonl": lambda path: path.write_text("\n\n".join(map(json.dumps, RECORDS))),
    "lists.csv": lambda path: pd.DataFrame([vars(s) | {"context": list(s.context)} for s in EXPECTED]).to_csv(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert clseg.read_stories(tmp_path / name) == EXPECTED


def test_datasets_and_hub_ids(monkeypatch):
    parts = {"train": RECORDS[:1], "validation": RECORDS[1:]}
    hub = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in parts.items()})
    monkeypatch.setattr(datasets, "load_dataset", {"someone/stories": hub}.__getitem__)
    assert clseg.read_stories(datasets.Dataset.from_list(RECORDS)) == EXPECTED
    assert read_split("someone/stories") == (EXPECTED[:1], EXPECTED[1:], [])
    with pytest.raises(clseg.InputError, match="someone/else: no such file, and no hub dataset"):
        clseg.read_stories("someone/else")


def test_text_files_and_pairs(tmp_path):
    source = saved(tmp_path, "a.source", "Mr. Lee ran. He fell.\n")
    target = saved(tmp_path, "a.target", "It hurt.\n")
    texts = [
        "Mr. Lee ran. He fell. It hurt.\n\n",
        "Mr. Lee ran.\tHe fell.\tIt hurt.",
        "Ow\tMr. Lee ran. He fell. It hurt.",
    ]
    for given_as in [source, (source, target), *(saved(tmp_path, f"{n}.txt", text) for n, text in enumerate(texts))]:
        (story,) = clseg.read_stories(given_as)
        assert (story.context, story.ending) == (("Mr. Lee ran.", "He fell."), "It hurt.")
    (unfinished,) = clseg.read_stories(tmp_path / "0.txt", contexts_only=True)
    assert len(unfinished.context) == 3 and unfinished.ending == ""
    with pytest.raises(clseg.InputError, match="has 1 lines, but .* has 2"):
        clseg.read_stories((source, saved(tmp_path, "b.txt", "One.\nTwo.\n")))


def test_named_columns_and_own_negatives(tmp_path):
    path = saved(tmp_path, "a.csv", "Key,Start,Middle,Good End,Bad End,negative_so\nk,One.,Two.,Three.,No.,Zero.\n")
    (story,) = clseg.read_stories(path, "id=Key,context=Start+Middle,ending=Good End")
    assert story == clseg.Story("k", ("One.", "Two."), "Three.", {"so": "Zero."})
    (story,) = clseg.read_stories(path, {"context": "start", "ending": "good end", "negatives": "Bad End"})
    (again,) = clseg.read_stories(clseg.preference_rows([story]))
    assert (again.prompt, again.ending, *again.negatives.values()) == ("One.", "Three.", "No.")


def test_a_ready_made_split_is_respected(tmp_path):
    for part in "train", "val", "test":
        shutil.copy(SAMPLE / f"roc_{part}.csv", tmp_path)
    assert [len(part) for part in read_split(tmp_path)] == [48, 4, 12]
    path = saved(tmp_path, "a.csv", "context,ending,split\nA.,B.,train\nC.,D.,Test\nE.,F.,\n")
    with pytest.raises(clseg.InputError, match="line 4: other stories are split"):
        read_split(path)


def test_story_cloze_under_any_name(tmp_path):
    table = pd.read_csv(SAMPLE / "sct_1.0_val.csv")
    table.to_csv(tmp_path / "anything.csv", index=False)
    assert table.AnswerRightEnding[0] == 2
    assert clseg.read_stories(tmp_path / "anything.csv")[0].ending == table.RandomFifthSentenceQuiz2[0]
    table.drop(columns="AnswerRightEnding").to_csv(tmp_path / "blind.csv", index=False)
    story = clseg.read_stories(tmp_path / "blind.csv")[0]
    assert len(story.context) == 4 and story.ending == ""
    with pytest.raises(clseg.InputError, match="blind.csv, line 2: .*no answer column"):
        read_cloze(tmp_path / "blind.csv")


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.csv", "", "the file is empty"),
        ("a.csv", "context,ending\n", "has no rows"),
        ("a.csv", "foo,bar\n1,2\n", "line 1: no column for the story.*found: foo, bar"),
        ("a.csv", "context,ending\nA.,B.\nC, D.,E.\n", "line 3: 3 fields where the header has 2"),
        ("a.csv", "context,ending\nA.,B.\nC.\n", "line 3: 1 fields"),
        ("a.csv", 'context,ending\n"A.,B.\nC.,D.\n', "line 2: .*check its quotes"),
        ("a.csv", "context,ending,Ending\nA.,B.,C.\n", "two columns are called 'ending'"),
        ("a.csv", "id,context,ending\n1,A.,B.\n1,C.,D.\n", "line 3: the id '1' was already used at .*line 2"),
        ("a.csv", "sentence1,sentence3\nA.,B.\n", "no column for sentence 2"),
        ("a.csv", "s1,s2,s3\nA.,,C.\n", "line 2: sentence 2 is empty"),
        ("a.csv", "context,ending\n,B.\n", "line 2: the context is empty"),
        ("a.csv", "context,ending1,ending2,answer\nA.,B.,C.,0\n", "line 2: the right ending must be 1 or 2"),
        ("a.jsonl", '{"story": "A b. C d."}\n{"story": ', "line 2: not valid JSON"),
        ("a.jsonl", '{"story": "A b. C d."}\n\n{"title": "x"}', "line 3: no column 'context'"),
        ("a.txt", "One. Two.\nOnly one.\n", "line 2: a story needs at least two sentences"),
        ("a.txt", "Go on. " * 20_000, "line 1: the story is longer than the limit"),
        ("a.xlsx", "not a workbook", "not an xlsx workbook"),
        ("a.parquet", "not parquet", "not a Parquet file"),
    ],
    ids=lambda value: value[:25],
)
def test_bad_files_are_named(tmp_path, name, text, message):
    with pytest.raises(clseg.InputError, match=f"{name}.*{message}"):
        clseg.read_stories(saved(tmp_path, name, text))


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(tables.MAX_FILE_BYTES + 1)
    with pytest.raises(clseg.InputError, match="huge.csv: larger than the limit"):
        clseg.read_stories(tmp_path / "huge.csv")


sentences = st.text("abcé漢,;|\"' 0.=", min_size=1, max_size=12).map(lambda text: " ".join(f"x{text}".split()))


@given(st.lists(st.tuples(sentences, sentences, sentences), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_any_text_survives_a_table(tmp_path_factory, rows, delimiter):
    path = saved(tmp_path_factory.mktemp("table"), "a.csv", delimited([HEADER[1:], *rows], delimiter=delimiter))
    assert [(*story.context, story.ending) for story in clseg.read_stories(path)] == rows


@given(st.text("Ab .!?\"'()♨∯", max_size=40))
def test_splitting_sentences_loses_no_character(text):
    assert " ".join(split_sentences(text)).split() == text.split()


@given(st.integers(10, 80).flatmap(lambda count: st.permutations(range(count))), st.integers(0, 9))
def test_the_split_is_a_partition_that_ignores_row_order(order, seed):
    stories = [clseg.Story(str(number), ("A.",), "B.") for number in order]
    split = clseg.split_stories(stories, seed)
    assert split == clseg.split_stories(sorted(stories, key=lambda story: story.id), seed)
    assert sorted(int(story.id) for part in split for story in part) == sorted(order)
    assert len(split.val) == len(split.test) == len(order) // 10


@pytest.mark.slow
def test_the_real_corpora_read_and_their_overlap_is_removed(corpora):
    test, val = (clseg.read_stories(corpora / f"roc_{part}.csv") for part in ("test", "val"))
    rewrites = read_timetravel(corpora / "timetravel_train.jsonl")
    assert len(test) == len(val) == 9816 and len(read_sst2(corpora / "sst2_dev.tsv")) == 872
    assert len(rewrites) - len(HeldOut(test + val).remove_rewrites(rewrites)) == 1083 + 4344


def test_other_researchers_files_read(corpora):
    for path in (corpora / "shapes").iterdir():
        stories = clseg.read_stories(path)
        assert len(stories) in {49, 50} and all(story.ending for story in stories), path
        assert sum(len(story.context) == 4 for story in stories) >= len(stories) - 2, path


def test_a_ragged_row_is_a_shorter_story_with_a_notice(tmp_path, capsys):
    stories = clseg.read_stories(saved(tmp_path, "a.csv", "s1,s2,s3\nA.,B.,C.\nD.,E.,\n"))
    assert [story.ending for story in stories] == ["C.", "E."]
    assert "line 3: the last sentence column is empty" in capsys.readouterr().err


def test_decomposed_accents_and_a_spreadsheets_numbers(tmp_path):
    path = saved(tmp_path, "a.csv", "context,ending1,ending2,answer\nZoe\u0308 ran.,No.,Yes.,2E+00\n")
    (story,) = clseg.read_stories(path)
    assert (story.prompt, story.ending) == ("Zo\u00eb ran.", "Yes.")
