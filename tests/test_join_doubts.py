"""Endings that only look keyed, repeated or in order."""

import pandas as pd
import pytest

import clseg
from clseg import InputError, Story
from clseg.data.join import endings_by_id, join_endings


@pytest.fixture
def numbered(stories):
    return [Story(str(number), story.context, story.ending) for number, story in enumerate(stories[:20], 1)]


def golds(stories):
    return [story.ending for story in stories]


def test_row_numbers_are_never_taken_for_ids(numbered, stories):
    series = pd.Series(golds(numbered))
    for some in series[10:], series[10:][::-1]:
        with pytest.raises(InputError, match="could"):
            endings_by_id(numbered, some)
    for known in numbered, stories[:20]:
        assert join_endings(known[10:], series[10:]) == golds(known[10:])
    assert join_endings(numbered, pd.Series(golds(numbered), range(1, 21))[::-1]) == golds(numbered)
    assert clseg.score(pd.Series(golds(numbered)[10:]), series[10:])["rougeL_f"] == 100


def test_an_ending_may_echo_a_context(numbered):
    station = "I left it outside the railway station."
    echoes = [
        Story("a", ("Good morning!",), "Good morning! How did you sleep?"),
        Story("b", ("Where is your bicycle?",), station),
        Story("c", (station,), f"Really? {station} How odd."),
    ]
    for known in [*numbered, *echoes], echoes[1:2] + [Story("c", (station,), "Where is your bicycle?")]:
        assert join_endings(known, {story.id: story.ending for story in known}) == golds(known)
        assert join_endings(known, golds(known)) == golds(known)


def test_an_instruction_that_is_repeated_is_taken_off_with_the_context(numbered):
    prompts = [f"Story: {story.prompt}\nEnding:" for story in numbered]
    rows = [{"prompt": p, "generated_text": f"{p} {s.ending}"} for p, s in zip(prompts, numbered, strict=True)]
    assert join_endings(numbered, rows[::-1]) == golds(numbered)


@pytest.mark.parametrize(
    "lines, cause",
    [
        (lambda s: ["model_output", *["It went well."] * 19], "looks like a header"),
        (lambda s: [f"{each.id}\t{each.ending}\t-0.53" for each in s], "more than an id and an ending"),
        (lambda s: [f"{each.id}\tgpt2\t{each.ending}" for each in s], "more than an id and an ending"),
        (lambda s: ["id\ttext\tmine", *(f"{each.id}\t{each.prompt}\tFine." for each in s)], "holds the contexts"),
        (lambda s: ["idx\tending", *(f"{n}\tFine." for n in [*range(1, 20), 0])], "shuffled row numbers"),
    ],
)
def test_what_is_no_ending_is_never_scored(stories, tmp_path, lines, cause):
    (tmp_path / "a.txt").write_text("\n".join(lines(stories[:20])))
    with pytest.raises(InputError, match=cause):
        join_endings(stories[:20], tmp_path / "a.txt")


def test_a_stray_token_does_not_merge_stories_unnoticed(stories, tmp_path, capsys):
    lines = [f"{story.prompt} {story.ending}" for story in stories[:20]]
    (tmp_path / "a.txt").write_text("\n".join([*lines[:9], lines[9] + "</s>", *lines[10:]]))
    assert len(clseg.read_stories(tmp_path / "a.txt")) == 2 and "read as 2 stories" in capsys.readouterr().err
    (tmp_path / "b.txt").write_text("\n".join(f"{story.prompt} <|sep|> {story.ending} Bye." for story in stories[:20]))
    assert len(clseg.read_stories(tmp_path / "b.txt")) == 20
