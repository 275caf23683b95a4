"""Twenty stories and their own gold endings: however these are saved, they meet, or one line says why not."""

import csv
import json
import random
from dataclasses import replace

import datasets
import numpy as np
import pandas as pd
import pytest

import clseg
from clseg import InputError, Story
from clseg.cli import main
from clseg.comparing import read_sources
from clseg.data.join import endings_by_id, endings_per_story, join_endings


@pytest.fixture
def twenty(stories):
    return stories[:20]


@pytest.fixture
def gold(twenty):
    return [story.ending for story in twenty]


@pytest.fixture
def table(twenty):
    """The stories, shuffled. The index holds their row numbers."""
    rows = [{"id": story.id, "context": story.prompt, "ending": story.ending} for story in twenty]
    return pd.DataFrame(rows).sample(frac=1, random_state=0)


def saved(folder, name, content):
    path = folder / name
    if not isinstance(content, pd.DataFrame):
        path.write_text("".join(f"{line}\n" for line in content), encoding="utf-8")
    elif path.suffix in {".json", ".jsonl"}:
        content.to_json(path, orient="records", lines=path.suffix == ".jsonl")
    elif path.suffix in {".csv", ".txt"}:
        content.to_csv(path, index=False, sep="," if path.suffix == ".csv" else "\t")
    else:
        getattr(content, {".xlsx": "to_excel", ".parquet": "to_parquet"}[path.suffix])(path, index=False)
    return path


def refused(stories, source, message, join=join_endings):
    with pytest.raises(InputError, match=message) as caught:
        join(stories, source)
    assert "\n" not in str(caught.value)


TABLES = {
    "storyid": lambda t: t[["id", "ending"]].rename(columns={"id": "storyid"}),
    "unusual key": lambda t: t[["id", "ending"]].set_axis(["Tale", "Prediction"], axis=1),
    "context": lambda t: t[["context", "ending"]],
    "both": lambda t: t,
    "instruction": lambda t: pd.DataFrame({"question": "End this story: " + t.context + " End:", "output": t.ending}),
    "other ids": lambda t: t.assign(id=range(20)),
    "row numbers beside ids": lambda t: t[["ending"]].assign(id=range(20), storyid=t.id),
    "metadata": lambda t: t[["id", "ending"]].assign(source="gpt2", prompt="End the story for me.", seed=1),
    "reference": lambda t: pd.DataFrame({"prediction": t.ending, "reference": t.ending}),
    "repeated context": lambda t: pd.DataFrame({"generated_text": t.context + " " + t.ending}),
    "id and repeated context": lambda t: pd.DataFrame({"id": t.id, "ending": t.context + "\n" + t.ending}),
}
LINES = {
    "id and tab": lambda t: t.id + "\t" + t.ending,
    "context and tab": lambda t: t.context + "\t" + t.ending,
    "id, context and tab": lambda t: t.id + "\t" + t.context + "\t" + t.ending,
    "repeated context": lambda t: t.context + " " + t.ending,
    "no space between": lambda t: t.context + t.ending,
    "tokenized context": lambda t: t.context.str.lower().str.replace(".", " .") + " " + t.ending,
}


@pytest.mark.parametrize("form", TABLES)
def test_a_shuffled_table_goes_by_its_key(twenty, gold, table, tmp_path, form):
    frame = TABLES[form](table)
    dataset = datasets.Dataset.from_pandas(frame, preserve_index=False)
    files = [saved(tmp_path, f"a.{suffix}", frame) for suffix in ("csv", "txt", "json", "jsonl", "xlsx", "parquet")]
    for source in *files, frame.reset_index(drop=True), frame.to_dict("records"), dataset, dataset[:]:
        assert join_endings(twenty, source) == gold


@pytest.mark.parametrize("form", LINES)
def test_shuffled_lines_go_by_their_key(twenty, gold, table, tmp_path, form):
    lines = list(LINES[form](table))
    assert join_endings(twenty, saved(tmp_path, "a.txt", lines)) == join_endings(twenty, lines) == gold


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_tsv_file_needs_no_header(twenty, tmp_path, quoting):
    endings = ['She said "no."', '"Go."', ""]
    series = pd.Series(endings, index=[story.id for story in twenty[:3]])
    series[::-1].to_csv(tmp_path / "a.tsv", sep="\t", header=False, quoting=quoting)
    assert join_endings(twenty[:3], tmp_path / "a.tsv") == endings


def test_objects_in_python(twenty, gold, table, tmp_path):
    series = table.set_index("id").ending
    series.rename_axis(None).to_csv(tmp_path / "a.csv")
    piped = [[{"generated_text": text}] for text in table.context + " " + table.ending]
    keyed = [series, series.rename_axis(None), dict(series), table.set_index("context").ending, tmp_path / "a.csv"]
    for source in *keyed, table, piped, twenty[::-1], gold, iter(gold), np.array(gold), pd.Series(gold):
        assert join_endings(twenty, source) == gold
    assert join_endings(twenty[:2] * 2, dict(series)) == gold[:2] * 2
    refused(twenty, table.ending, r"endings\[\d+\]: the id '\d+' is not a story")


@pytest.mark.parametrize("header", ["ending", "Ending", "generated_text"])
def test_a_header_is_no_ending(twenty, gold, tmp_path, header):
    assert join_endings(twenty, saved(tmp_path, "a.txt", [header, *gold])) == gold
    refused(twenty, saved(tmp_path, "a.txt", [header, *gold[:-1]]), "a.txt: has 19 endings, but there are 20")


def test_position_is_checked_against_the_text(twenty, gold, tmp_path):
    shuffled = random.Random(0).sample(gold, 20)
    named = [f"{story.context[0].split()[0]} left at last." for story in twenty]
    assert join_endings(twenty, saved(tmp_path, "a.txt", named)) == named
    assert join_endings(twenty, saved(tmp_path, "a.txt", gold[:1] * 20)) == gold[:1] * 20
    for lines in shuffled, ["my endings", *gold[:-1]], [*gold[:18], gold[19], gold[18]], named[1:] + named[:1]:
        refused(twenty, saved(tmp_path, "a.txt", lines), r"a.txt, line \d+: this ending is another story's")
    assert join_endings(twenty, shuffled) == shuffled  # a list is the caller's own pairing


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda t: t.assign(id=t.id.to_numpy()[::-1]), "line 2: the id .* and the context .* are not of the same"),
        (lambda t: t.assign(context="This is the other story " + t.id), "line 2: .* are not of the same story"),
        (lambda t: t.assign(output="The end."), "'ending' and 'output' could both be the ending"),
        (lambda t: pd.concat([t, t[:1]]), "line 22: the id .* is repeated"),
        (lambda t: t[1:], "a.csv: no ending for 1 of the stories"),
        (lambda t: t[["ending"]].assign(id=range(20)), "line 2: the id '0' is not a story"),
        (lambda t: t[["context"]], "no column for ending"),
    ],
)
def test_tables_that_disagree_are_refused(twenty, table, tmp_path, change, message):
    refused(twenty, saved(tmp_path, "a.csv", change(table)), message)


@pytest.mark.parametrize("form", ["{id},{ending}", "{id}: {ending}", "{ending}\t{id}", '{{"ending": "{ending}"}}'])
def test_an_id_is_never_scored_as_text(twenty, tmp_path, form):
    refused(twenty, saved(tmp_path, "a.txt", [form.format(**vars(story)) for story in twenty]), "a.txt, line 1: ")


def test_empty_endings_keep_their_places_and_are_counted(twenty, gold, table, tmp_path):
    endings = ["" if number % 3 == 1 else text for number, text in enumerate(gold)]
    frame = pd.DataFrame({"id": [story.id for story in twenty], "ending": endings})
    sources = [
        saved(tmp_path, "a.txt", endings),
        saved(tmp_path, "b.txt", ["ending", *endings]),
        saved(tmp_path, "c.txt", frame.id + "\t" + frame.ending),
        saved(tmp_path, "d.txt", [f"{story.prompt} {text}" for story, text in zip(twenty, endings, strict=True)]),
        saved(tmp_path, "a.csv", frame[["ending"]]),
        saved(tmp_path, "a.jsonl", frame[["ending"]]),
        saved(tmp_path, "a.json", [json.dumps(endings)]),
        saved(tmp_path, "a.xlsx", frame[::-1]),
    ]
    for source in sources:
        assert join_endings(twenty, source) == endings, source
    scores = clseg.score(endings, gold)
    assert (scores["empty"], scores["n"], scores["rougeL_f"]) == (7, 20, 65)


def test_an_ending_keeps_its_opening_quote_and_a_copy_stays():
    stories = [Story("a", ('She said "go."',)), Story("b", ("It rained.",))]
    assert join_endings(stories, ['It rained. "Oh."', 'She said "go." "No."']) == ['"No."', '"Oh."']
    assert join_endings(stories, ['She said "go."', "It rained."]) == ['She said "go."', "It rained."]
    assert join_endings(stories, ["It rained.", "We left."]) == ["It rained.", "We left."]


@pytest.mark.parametrize("context", ['She said "go".', "She said 'go'.", "She got a B-.", "She waited...", "She left"])
@pytest.mark.parametrize("ending", ['"No."', "...and then it rained.", "'Tis done."])
def test_a_repeated_context_takes_only_its_own_marks(context, ending):
    story = Story("a", ("Mara had a long day at the office.", context))
    assert join_endings([story], [f"{story.prompt} {ending}"]) == [ending]


def test_stories_that_share_a_context(twenty):
    stories = [twenty[0], replace(twenty[0], id="twin", ending="It snowed."), twenty[1]]
    rows = [{"context": story.prompt, "ending": story.ending} for story in stories]
    expected = [story.ending for story in stories]
    assert join_endings(stories, rows) == join_endings(stories, stories[::-1]) == expected
    refused(stories, rows[::-1], "twin share this context; give the endings ids")
    refused(stories, rows[1:], "share this context", endings_by_id)


def test_a_context_inside_another(twenty):
    stories = [replace(twenty[0], id="short", context=twenty[0].context[:2]), twenty[0]]
    rows = [{"context": story.prompt, "ending": story.id} for story in stories]
    assert join_endings(stories, rows[::-1]) == [story.id for story in stories]


def test_ids_are_matched_by_number(tmp_path):
    stories = [Story(name, ("A dog ran.",)) for name in ("1", "2.0", "007", "7")]
    path = saved(tmp_path, "a.csv", ["id,ending", "7.0,D.", "007,C.", "2,B.", "1.0,A."])
    assert join_endings(stories, path) == ["A.", "B.", "C.", "D."]
    assert endings_by_id(stories, {7.0: "D.", 1: "A."}) == {"1": "A.", "7": "D."}
    refused(stories[:2], saved(tmp_path, "a.csv", ["id,ending", "1,A.", "1.0,B."]), "line 3: the id '1.0' is repeated")
    assert join_endings(stories[1::-1], saved(tmp_path, "a.txt", ["1\tA.", "2\tB."])) == ["B.", "A."]
    refused(stories[:2], saved(tmp_path, "a.csv", ["n,ending", "2,B.", "1,A."]), "'n' could be the story's id")
    refused(stories[:2], saved(tmp_path, "a.csv", ["id,storyid,ending", "1,2,B.", "2,1,A."]), "not of the same story")


def test_only_a_key_may_leave_stories_out(twenty, gold, table):
    assert endings_by_id(twenty, table.sort_index()[:5]) == {story.id: story.ending for story in twenty[:5]}
    refused(twenty, gold[:5], "has 5 endings, but there are 20", endings_by_id)
    refused(twenty, {"nobody": "A."}, "no ending for 20 of the stories", endings_by_id)


def test_a_teacher_may_end_a_story_many_times(tmp_path):
    stories = [Story(name, ("A dog ran.",)) for name in "12"]
    path = saved(tmp_path, "a.csv", ["storyid,ending", "2.0,A.", "9.0,B.", "1.0,C.", "2.0,D."])
    assert list(endings_per_story(stories, path, others=True).items()) == [("2", ["A.", "D."]), ("1", ["C."])]
    refused(stories, path, "line 3: the id '9.0' is not a story", endings_per_story)
    refused(stories, ["A.", "B."], "nothing says which story", endings_per_story)
    refused(stories, [{"id": 1, "ending": ""}], "row 1: the ending is empty", endings_per_story)


def test_score_goes_by_keys(twenty, gold, table):
    series = table.set_index("id").ending
    by_id = {story.id: story.ending for story in twenty}
    several = {name: ["It snowed.", text] for name, text in by_id.items()}
    for references in twenty, table.sort_index(), by_id, several, pd.Series(by_id):
        for endings in series, dict(series), table:
            assert clseg.score(endings, references)["rougeL_f"] == 100
    for endings, references in (table.ending, pd.Series(gold)), (gold, twenty), (pd.Series(gold)[5:], gold[5:]):
        assert clseg.score(endings, references)["rougeL_f"] == 100
    for endings, references in (series, gold), (table.ending, gold), (gold, series), (pd.Series(gold), table.ending):
        with pytest.raises(InputError, match="have only an order"):
            clseg.score(endings, references)
    with pytest.raises(InputError, match="no ending for 1 of the stories"):
        clseg.score(series[1:], series)


@pytest.fixture
def doors(twenty, gold, tiny_judge, tmp_path, capsys):
    """Each way in, as a function that says whether a source's endings met their own stories."""
    path = saved(tmp_path, "stories.jsonl", [json.dumps(vars(story)) for story in twenty])
    fits = clseg.judge(twenty, gold, tiny_judge)

    def command(*words):
        status = main([str(word) for word in words])
        said = capsys.readouterr()
        if status:
            assert status == 2 and said.err.count("\n") == 1
            raise InputError(said.err)
        return said.out

    def judged(source):
        lines = command("judge", path, "--endings", source, "--model", tiny_judge).splitlines()
        return [json.loads(line)["fit"] for line in lines] == pytest.approx(fits, abs=0.1)

    def compared(source):
        theirs, ours = read_sources(twenty, {"theirs": source, "ours": gold})
        return theirs.endings == ours.endings

    return {
        "clseg score": lambda source: json.loads(command("score", source, path))["rougeL_f"] == 100,
        "clseg judge": judged,
        "score": lambda source: clseg.score(source, twenty)["rougeL_f"] == 100,
        "judge": lambda source: clseg.judge(twenty, source, tiny_judge) == fits,
        "compare": compared,
    }


def test_every_command_and_function_joins_alike(doors, gold, table, tmp_path):
    sources = [saved(tmp_path, f"{form}.csv", TABLES[form](table)) for form in ("storyid", "context")]
    sources += [saved(tmp_path, f"{form}.txt", LINES[form](table)) for form in ("id and tab", "repeated context")]
    short = saved(tmp_path, "short.txt", ["ending", *gold[:-1]])
    for name, meets in doors.items():
        objects = [] if name.startswith("clseg") else [table.set_index("id").ending, table[["context", "ending"]]]
        for source in sources + objects:
            assert meets(source), (name, source)
        with pytest.raises(InputError, match="has 19 endings, but there are 20"):
            meets(short)
