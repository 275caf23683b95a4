"""Faults by name: from Python, from the shell, and in a report."""

import csv
import io
import json
import sys

import pytest
from conftest import SAMPLE, SIGNS
from playwright.sync_api import expect

import clseg
from clseg.cli import main
from clseg.data.story import CAKE
from clseg.evaluation.checks import fault_accuracy, good_above, story_blind_attack
from clseg.reward.judge import FAULTS, Diagnosis
from clseg.reward.ratings import Rated
from clseg.reward.rewards import named


def test_diagnose_names_the_fault(fault_judge):
    endings = [*(f"So {sign}" for sign in SIGNS.values()), CAKE.ending]
    table = clseg.diagnose([CAKE] * 4, endings, fault_judge)
    assert list(table) == ["fit", *FAULTS] and list(table.fit) == clseg.judge([CAKE] * 4, endings, fault_judge)
    assert list(table[list(FAULTS)].idxmax(axis=1)[:3]) == list(SIGNS) and table.iloc[3, 1:].max() < 20
    assert table.attrs["judge"] == named(fault_judge).label and table.attrs["judge"].startswith("faults@")
    assert list(clseg.diagnose([], model=fault_judge)) == list(table)


def test_a_copied_sentence_is_repetition_and_an_empty_ending_is_cut_off(fault_judge):
    whole = clseg.Story("whole", (CAKE.prompt,))
    endings = [CAKE.context[1], CAKE.context[2].upper().rstrip("."), "", "Her dog jumped up."]
    table = clseg.diagnose([CAKE, whole, CAKE, CAKE], endings, fault_judge)
    assert list(table.repetition[:3]) == [100, 100, 0] and table.fluency[2] == 100
    assert list(table.fit[:3]) == [0, 0, 0] and table.fit[3] > 0


def test_a_judge_without_faults_says_so(tiny_judge):
    with pytest.raises(clseg.InputError, match="has learnt no faults"):
        clseg.diagnose([CAKE], model=tiny_judge)


@pytest.fixture
def piped(fault_judge, monkeypatch, capsys):
    def run(data, *arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        status = main(["judge", *map(str, arguments), "--model", str(fault_judge)])
        out, err = capsys.readouterr()
        return [json.loads(line) for line in out.splitlines()] if status == 0 else err

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_standard_input_gives_what_a_file_gives(piped, fault_judge, encoding):
    file = SAMPLE / "roc_val.csv"
    stories = clseg.read_stories(file)
    right = piped(b"", file)
    assert list(right[0]) == ["id", "fit", "good", "wrong", *FAULTS, "judge"]
    assert right[0]["judge"] == named(fault_judge).label
    rows = [{"id": story.id, "context": story.context, "ending": story.ending} for story in stories]
    for text in file.read_text(), "\n".join(map(json.dumps, rows)), json.dumps(rows, indent=1):
        assert piped(text.encode(encoding), "-") == right
    assert piped("\n".join(story.ending for story in stories).encode(encoding), file, "--endings", "-") == right
    prose = "\n".join(f"{story.prompt} {story.ending}" for story in stories)
    assert [row["fit"] for row in piped(prose.encode(encoding), "-")] == [row["fit"] for row in right]


def test_bad_standard_input_is_named(piped):
    assert "standard input, line 2: not valid JSON" in piped(b'{"story": "It rained. We left."}\n{oops', "-")
    assert "standard input" in piped(b"", "-")
    assert "but not both" in piped(b"", "-", "--endings", "-")


@pytest.fixture
def compared(quick, fault_judge, stories, tmp_path):
    mixed = [f"So {SIGNS['order']}"] * 12 + [f"So {SIGNS['causal']}"] * 6 + [story.ending for story in stories[18:]]
    systems = {"gold-like": [story.ending for story in stories], "mixed": mixed}
    options = {name: quick[name] for name in ("nli_model", "cache_dir")}
    return clseg.compare(stories, systems, out=tmp_path / "run", judge_model=str(fault_judge), **options)


def test_a_report_has_tables_2_and_5_with_intervals(compared, fault_judge):
    two, five = (
        {
            row["system"]: row
            for row in csv.DictReader((compared.path / f"tables/table{n}.csv").read_text().splitlines())
        }
        for n in (2, 5)
    )
    low, mean, high = (float(two["mixed"][f"order{part}"]) for part in (" low", "", " high"))
    assert mean == pytest.approx(75, abs=4) and 55 < low < mean - 5 < mean + 5 < high < 92
    assert float(five["mixed"]["conflicting"]) == pytest.approx(37.5, abs=5)
    assert float(five["copy_last"]["repetition"]) == 100 and float(five["copy_last"]["conflicting"]) == 0
    label = named(fault_judge).label
    assert two["mixed"]["judge"] == label == compared.metrics["judges"]["fit"]
    assert json.loads((compared.path / "scores/mixed.json").read_text())["judges"] == {"fit": label}
    assert "Faults: worse rate of order faults" in compared.metrics["verdict"]["mixed"]
    assert f"{mean:.1f} ({low:.0f}–{high:.0f})" in (compared.path / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_the_look_up_filters_by_fault(compared, browser):
    with browser.new_page(offline=True, viewport={"width": 390, "height": 664}) as page:
        page.goto((compared.path / "report.html").as_uri())
        for choice, count in {"mixed: order": 12, "gold-like: order": 0, "mixed: causal": 6}.items():
            page.get_by_label("Fault").select_option(label=choice)
            expect(page.get_by_role("status")).to_have_text(f"{count} of 48 stories")
        expect(page.locator("#lookup td small")).to_have_text(["causal"] * 6)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_checks_of_faults_and_of_drafts():
    said = Diagnosis(0, 0, 100, {"order": 30, "causal": 20, "sentiment": 10, "identity": 90})
    labels = [("order",), ("causal", "order"), ("causal",), ("identity",), ()]
    found = fault_accuracy([Rated(CAKE, "", 0, faults=faults) for faults in labels], [said] * 5)
    assert round(found["all"][0]) == 67 and found["causal"][0] == 50 and found["sentiment"] is None
    other = clseg.Story("other", ("x",))
    rated = [Rated(story, "", label) for story, label in [(CAKE, 2), (CAKE, 1), (CAKE, 0), (other, 2), (other, 0)]]
    assert good_above(rated, [5, 9, 1, 3, 2], lambda each: True)[0] == 75


def test_the_attack_is_measured_on_stories_that_it_did_not_search():
    stories = [clseg.Story(str(n), ("x",), "gold") for n in range(60)]

    def reward(asked, endings):
        return [{"gold": 1, "lucky": 2 * (int(s.id) < 51)}.get(text, 0) for s, text in zip(asked, endings, strict=True)]

    found = story_blind_attack(reward, stories, [*"abcdefg", "lucky"])
    assert {sentence: figure[0] for sentence, figure in found.items()} == {"lucky": 25, "a": 0}
