"""The human study. Every rating made here is SYNTHETIC: it tests arithmetic and is never a result."""

import csv
import json

import numpy as np
import pytest

import clseg
from clseg.cli import main
from clseg.report.study import SCALES, agreement, make_study, score_study

HOSTILE = '=1+1 </script><img src=x onerror="document.title=1"> & "so"'
STORIES = [clseg.Story(name, (f"Story {name}.",), "Gold.") for name in "ab"]
ENDINGS = {"alpha_system": {"a": "Good.", "b": "Same."}, "beta_system": {"a": HOSTILE, "b": "Same."}}


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write(path, rows):
    with path.open("w", encoding="utf-16", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture
def synthetic_study(tmp_path):
    key = make_study(STORIES, ENDINGS, tmp_path, count=2)
    sheets = sorted(tmp_path.glob("raters/*.csv"))
    for rater, sheet in enumerate(sheets):
        synthetic = {
            "Good.": ([3, 3, 0][rater], ""),
            "Same.": (2, ""),
            "'" + HOSTILE: ([0, 1, 2][rater], "conflicting"),
        }
        rows = [row | dict.fromkeys(SCALES, synthetic[row["ending"]][0]) for row in read(sheet)]
        write(sheet, [row | {"error": synthetic[row["ending"]][1]} for row in rows])
    return key, sheets


def test_the_study_is_blind_shuffled_and_never_overwritten(tmp_path, stories):
    endings = {name: {s.id: s.context[n] for s in stories} for n, name in enumerate(ENDINGS)}
    make_study(stories, endings, tmp_path, count=30)
    assert not any("_system" in path.read_text() for path in (tmp_path / "raters").iterdir())
    first, second = ([row["item"] for row in read(tmp_path / f"raters/rater{n}.csv")] for n in (1, 2))
    assert len(first) == 60 and first != second and sorted(first) == sorted(second)
    items = json.loads((tmp_path / "key.json").read_text())["items"]
    assert 5 < sum(items[code]["systems"] == ["alpha_system"] for code in first[::2]) < 25
    with pytest.raises(clseg.InputError, match="never overwritten"):
        make_study(stories, endings, tmp_path, count=30)


def test_tables_2_and_5(synthetic_study):
    result = score_study(*synthetic_study)
    assert [row["order"] for row in result["table2_mean"].values()] == [2.0, 1.5]
    assert [row["order"] for row in result["table2_majority"].values()] == [2.5, 1.5]
    assert result["pairwise"] == [
        {"system": "alpha_system", "against": "beta_system", "wins": 1, "losses": 0, "ties": 1}
    ]
    assert result["table5"]["beta_system"]["conflicting"] == 1 and result["table5"]["alpha_system"]["lost"] == 0
    assert result["alpha"]["order"] == pytest.approx(agreement([[3, 2, 0], [3, 2, 1], [0, 2, 2]]))


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda text: text.replace(";2;2;2;2;2;", ";2;2;4;2;2;"), r"rater1.csv, line \d: order must be 0, 1, 2 or 3"),
        (lambda text: text.replace(";2;2;2;2;2;", ";;2;2;2;2;"), r"rater1.csv, line \d: fluency is missing"),
        (lambda text: text + text.splitlines()[1], r"line 5: rater1 rated item\d twice"),
        (lambda text: "\n".join(text.splitlines()[:-1]), r"rater1 is missing 1 items \(item\d\)"),
        (lambda text: text.replace("conflicting", "odd"), "error must be one of"),
        (lambda text: text.replace("1;study", "1;other"), "is not in this key"),
    ],
)
def test_faulty_ratings_are_named(synthetic_study, edit, message):
    key, sheets = synthetic_study
    sheets[0].write_text(edit(sheets[0].read_text("utf-16")))
    with pytest.raises(clseg.InputError, match=message):
        score_study(key, sheets)


def test_alpha_on_real_ratings(corpora):
    lines = (corpora / "ratings" / "union_roc_ant_data.txt").read_text().splitlines()
    votes = np.array([line.split("|||")[2].split() for line in lines], float).T
    assert agreement(votes, "nominal") == pytest.approx(0.1532, abs=1e-4)


def test_each_unfinished_sheet_gets_one_line(tmp_path, stories, capsys):
    endings = {name: {s.id: s.context[n] for s in stories} for n, name in enumerate(ENDINGS)}
    key = make_study(stories, endings, tmp_path, count=30)
    assert main(["study", "score", str(key), *map(str, sorted(tmp_path.glob("raters/rater[12].csv")))]) == 2
    first, second, third = capsys.readouterr().err.splitlines()
    assert first.endswith("rater1.csv, line 2: fluency is missing; 60 of this sheet's 60 endings are unfinished")
    assert "rater2.csv" in second and "rater3 is missing 60 items" in third


@pytest.mark.slow
def test_the_page_in_a_real_browser(tmp_path, browser):
    key = make_study(STORIES, ENDINGS, tmp_path, count=2, raters=1)
    with browser.new_page(offline=True) as page:
        shown, errors = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto((tmp_path / "raters" / "rater1.html").as_uri())
        for number in range(3):
            page.wait_for_selector("#progress:not(:empty)")
            assert f"Ending {number + 1} of 3; {number} rated" in page.inner_text("#progress")
            shown.append(page.inner_text("#ending"))
            page.keyboard.type("01230c" if shown[-1] == HOSTILE else "33333")
            page.keyboard.press("Enter")
            page.reload()
        page.wait_for_selector("#progress:not(:empty)")
        assert HOSTILE in shown and page.title() == "Rate story endings" and not errors
        with page.expect_download() as download:
            page.keyboard.press("e")
        download.value.save_as(tmp_path / "synthetic.csv")
    assert "'" + HOSTILE in [row["ending"] for row in read(tmp_path / "synthetic.csv")]
    result = score_study(key, [tmp_path / "synthetic.csv"])
    assert list(result["table2_mean"]["beta_system"].values()) == [1.5, 2, 2.5, 3, 1.5]
    assert result["table5"]["beta_system"]["conflicting"] == 1
