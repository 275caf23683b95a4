"""`clseg compare`, and the report in a real browser."""

import json
import shutil

import pytest
from conftest import ROOT, SAMPLE, flags
from playwright.sync_api import expect

import clseg
from clseg.cli import main
from clseg.comparing import read_sources
from clseg.report.figures import differences
from clseg.report.page import report_page
from clseg.report.runs import read_rows
from clseg.report.tables import on_rocstories, tables

STORED = ROOT / "tests" / "format1" / "run"
TEST = clseg.read_stories(SAMPLE / "roc_test.csv")
HOSTILE = '</script><img src=x onerror="document.title=1">'
ENDINGS = {
    "theirs": [HOSTILE, "", *(story.context[1] for story in TEST[2:])],
    "Org/Mine (v2)": {story.id: story.ending for story in TEST},
}


@pytest.fixture(scope="module")
def options(tiny_models, tiny_judge, tmp_path_factory):
    return {"judge_model": tiny_judge, "nli_model": tiny_models / "nli", "cache_dir": tmp_path_factory.mktemp("cache")}


@pytest.fixture(scope="module")
def versus(options, tmp_path_factory):
    return clseg.compare(TEST, ENDINGS, baseline="theirs", out=tmp_path_factory.mktemp("versus"), **options)


def test_lists_give_the_whole_report_and_a_study(versus, tiny_judge, tmp_path):
    assert list(versus.systems.index) == [*ENDINGS, "copy_first", "copy_last"]
    assert (
        versus.endings("Org/Mine (v2)") == ENDINGS["Org/Mine (v2)"]
        and list(versus.metrics["verdict"]) == [*ENDINGS][1:]
    )
    fits = clseg.judge(TEST, ENDINGS["theirs"], tiny_judge)
    assert versus.systems.fit["theirs"] == pytest.approx(sum(fits) / 12, abs=0.05) and fits[1] == 0
    first = versus.differences.iloc[0]
    assert first.measure == "fit" and first.difference == pytest.approx(versus.systems.fit.diff().iloc[1])
    assert "better ROUGE-L F" in versus.metrics["verdict"]["Org/Mine (v2)"]
    page = (versus.path / "report.html").read_text()
    assert "Differences from theirs" in page and "published" not in page and "the control" not in page
    assert main(["study", "make", str(versus.path), "--out", str(tmp_path)]) == 0
    assert json.loads((tmp_path / "key.json").read_text())["systems"] == list(ENDINGS)


@pytest.mark.usefixtures("brief_report")
def test_files_and_runs_are_matched_by_story(options, tmp_path, capsys):
    old, stories = clseg.Run(STORED), [*TEST, *clseg.read_stories(SAMPLE / "roc_val.csv")]
    rows = [{"id": f"mine{n}", "context": s.prompt, "ending": s.ending} for n, s in enumerate(stories)]
    (tmp_path / "stories.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "ft.txt").write_text("\n".join(story.ending for story in stories))
    sources = [tmp_path / "stories.jsonl", STORED, tmp_path / "ft.txt", f"again={tmp_path / 'ft.txt'}"]
    assert main(["compare", *map(str, sources), "--out", str(tmp_path / "out"), *flags(options)]) == 0
    said, run = capsys.readouterr(), clseg.Run(tmp_path / "out")
    assert "the 12 of 16 stories" in said.err and "clseg against control." in said.out
    assert run.endings("clseg") == {f"mine{n}": old.endings("clseg")[story.id] for n, story in enumerate(TEST)}
    assert run.systems.rougeL_f["again"] == 100 and "The paper's method" in run.metrics["about"]["clseg"]


@pytest.mark.usefixtures("brief_report")
def test_only_a_table_with_ids_may_leave_stories_out(options, tmp_path):
    paths = [tmp_path / name for name in ("a.jsonl", "b.jsonl", "lines.txt")]
    for path, stories in zip(paths, [TEST[:8], TEST[:2:-1]], strict=False):
        path.write_text("\n".join(json.dumps({"id": story.id, "ending": story.ending}) for story in stories))
    paths[2].write_text("\n".join(story.ending for story in TEST[:8]))
    run = clseg.compare(TEST, paths[:2], out=tmp_path / "out", **options)
    assert run.endings("a") == run.endings("b") == {story.id: story.ending for story in TEST[3:8]}
    with pytest.raises(clseg.InputError, match="lines.txt: has 8 endings, but there are 12"):
        clseg.compare(TEST, paths[1:], out=tmp_path / "other", **options)


@pytest.mark.usefixtures("brief_report")
def test_two_runs_get_names_of_their_own(options, tmp_path):
    other = shutil.copytree(STORED, tmp_path / "other")
    run = clseg.compare(STORED, [STORED, other], "run/clseg", tmp_path / "out", **options | {"judge_model": "none"})
    assert not run.differences.query("system == 'other/clseg'").difference.any() and run.metrics["primary"] == ""


@pytest.mark.parametrize(
    "endings, changes, message",
    [
        ({"a": ["x"] * 12}, {}, "two systems or more"),
        ({"a": ["x"] * 12, "b": ["x"] * 11}, {}, "b: has 11 endings, but there are 12"),
        ({"a": ["x"] * 12, "b": [None] * 12}, {}, "is None, and not text"),
        ({"a": ["x"] * 12, "b": {"nobody": "x"}}, {}, "no ending for 12 of the stories"),
        ({"a": ["x"] * 12, "gold": ["x"] * 12}, {}, "reserved"),
        ({"a": ["x"] * 12, "b": SAMPLE}, {}, "this is neither"),
        (ENDINGS, {"baseline": "their"}, "did you mean 'theirs'"),
        (ENDINGS, {"primary": "cloze"}, "cloze is not measured here"),
        (ENDINGS, {"lr": 1}, "does not use the setting lr"),
    ],
)
def test_bad_input_is_named_before_any_work(options, tmp_path, endings, changes, message):
    with pytest.raises(clseg.InputError, match=message):
        clseg.compare(TEST, endings, out=tmp_path / "out", **options, **changes)
    assert not (tmp_path / "out").exists()


def test_a_finished_comparison_is_never_overwritten(versus, options):
    with pytest.raises(clseg.InputError, match="holds a finished run"):
        clseg.compare(TEST, ENDINGS, baseline="Org/Mine (v2)", out=versus.path, **options)


def test_published_rows_are_for_rocstories_only():
    run = clseg.Run(STORED)
    for data_dir, stories, shown in ("sample", "", False), ("corpora", "mine.csv", False), ("corpora", "", True):
        run.manifest["settings"] |= {"data_dir": data_dir, "stories": stories}
        assert on_rocstories(run) == ("clseg (published)" in tables(run)["table1"].index) == shown


@pytest.mark.usefixtures("brief_report")
def test_rounding_error_gets_no_axis_and_an_undetected_interval_is_explained():
    run = clseg.Run(STORED)
    for row in run.metrics["differences"]:
        row |= {"difference": 1e-17, "low": -2e-17, "high": 3e-17, "detected": False}
    assert {panel.get_xlim() for panel in differences(run).axes} == {(-1, 1)}
    assert "here is why" not in report_page(run)
    next(row for row in run.metrics["differences"] if row["system"] == "clseg").update(low=1, high=2)
    assert "here is why" in report_page(run)


@pytest.mark.slow
def test_the_report_on_a_phone(versus, browser):
    with browser.new_page(offline=True, viewport={"width": 360, "height": 640}) as page:
        page.goto((versus.path / "report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.evaluate("[...document.querySelectorAll('a')].every(a => document.querySelector(a.hash))")
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [600]
        table = page.locator("#table-table1 ~ .scroll").first
        assert table.evaluate("table => { table.scrollLeft = 200; return table.scrollLeft }") == 200
        assert table.locator("td").first.bounding_box()["x"] == pytest.approx(table.bounding_box()["x"], abs=2)


@pytest.mark.slow
def test_any_story_can_be_looked_up_and_sorted_by_fit(versus, browser):
    fits = json.loads((versus.path / "scores" / "theirs.json").read_text())["scores"]["fit"]
    with browser.new_page(offline=True) as page:
        page.goto((versus.path / "report.html").as_uri())
        page.select_option("#lookup select", label="theirs: worst fit first")
        page.click("text=Ten more")
        shown = page.locator("#lookup tr:has(td:text-is('theirs')) td:last-child").all_inner_texts()
        assert [*map(int, shown)] == sorted(map(round, fits))
        page.fill("#lookup input", TEST[0].id)
        expect(page.locator("#lookup article")).to_have_count(1)
        assert HOSTILE in page.inner_text("#lookup article") and page.title() == "clseg report"


def test_a_table_with_a_row_for_each_story_and_system_is_several_sources(stories, tmp_path):
    path = tmp_path / "all.csv"
    rows = [f"{story.id},{system},By {system}." for story in stories[:3] for system in "ab"]
    path.write_text("\n".join(["ID,System,Ending", *rows]))
    found = {each.name: each.endings for each in read_sources(stories, [("mine", path)])}
    assert found == {f"mine/{system}": {story.id: f"By {system}." for story in stories[:3]} for system in "ab"}
    path.write_text("\n".join(["id,system,ending", *rows, rows[0]]))
    with pytest.raises(clseg.InputError, match="all.csv, line 8: .* is repeated"):
        read_sources(stories, [path])
    path.write_text("\n".join(["id,system,ending", *rows[:5], f"{stories[2].id},B,"]))
    with pytest.raises(clseg.InputError, match="line 7: 'B' and 'b' could be one system"):
        read_sources(stories, [path])
    path.write_text(path.read_text().replace(",B,", ",b,"))
    assert read_sources(stories, [path])[1].endings[stories[2].id] == ""
    path.write_text("\n".join(["id,system,ending", rows[0], rows[3]]))  # a chat's system messages, say
    assert [each.name for each in read_sources(stories, [path])] == ["all"]


def test_a_runs_rows_may_be_saved_again_and_a_damaged_one_is_named(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_bytes('\ufeff{"ending": "a\u2028b"}\r\n{"ending": "c"}\r\n\r\n'.encode())
    assert read_rows(path) == [{"ending": "a\u2028b"}, {"ending": "c"}]
    path.write_text('{"ending": "a"}\n{"ending": b}\n{"ending": "c"}\n')
    with pytest.raises(clseg.InputError, match="rows.jsonl, line 2: not valid JSON"):
        read_rows(path)
