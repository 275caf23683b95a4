"""The report of a stored run: its words, its plots and its tables, and the page on a phone."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

import clseg
from clseg.method.systems import describe
from clseg.report.figures import FIGURES
from clseg.report.page import write_report

STORED = Path(__file__).parent / "format1" / "run"
# The text of each number that an edge of the screen, of its box or of the first column hides in part.
CLIPPED = """box => [...box.querySelectorAll("td:not(:first-child)")].filter(cell => {
    const text = document.createRange();
    text.selectNodeContents(cell);
    const {left, right} = text.getBoundingClientRect();
    const edges = [cell.parentNode.cells[0], box].map(each => each.getBoundingClientRect().right);
    const isDrawn = getComputedStyle(cell).color !== "rgba(0, 0, 0, 0)";
    return isDrawn && [...edges, innerWidth].some(edge => left < edge - 1 && edge + 1 < right);
}).map(cell => cell.textContent)"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """The stored run with its report, after a story got an apostrophe and an accent, and ft a SYNTHETIC second seed."""
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("report") / "run")
    stories = folder / "stories.jsonl"
    stories.write_text(stories.read_text().replace("Bree missed", "Zoë didn't catch", 1), encoding="utf-8")
    run = clseg.Run(folder)
    run.metrics["seeds"] = {"ft": run.metrics["systems"]["ft"]}
    write_report(run)
    return folder / "report.html"


@pytest.fixture
def phone(browser, report):
    errors = []
    with browser.new_page(offline=True, viewport={"width": 390, "height": 664}, has_touch=True) as page:
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(report.as_uri())
        yield page
    assert not errors


def test_the_verdict_names_the_paper_and_says_what_a_system_is_before_its_name(report):
    verdict = report.read_text("utf-8").split("<h2>Verdict</h2>")[1].split("<nav")[0].replace("&#39;", "'")
    assert verdict.index("Xie et al., “CLSEG: Contrastive Learning of Story Ending Generation”") < verdict.index("<dt>")
    for name in "clseg", "gcl", "so", "cr", "rs":
        assert verdict.index(describe(name)) < verdict.index(f"<b>{name}</b>")


def test_a_systems_figure_is_the_same_in_every_table_of_one_metric_recipe(report):
    figures = {}
    for path in report.parent.glob("tables/*.csv"):
        rows = list(csv.DictReader(path.read_text("utf-8").splitlines()))
        if not re.search("RL-|ROUGE|BLEU|METEOR", str(rows)):
            continue
        tex = path.with_suffix(".tex").read_text("utf-8")
        assert f"Metric signature: {rows[0]['metric recipe']}" in tex
        for row in rows:
            if row["system"] == "ft" and "RL-F" in row:
                figures.setdefault(row["metric recipe"], set()).add(round(float(row["RL-F"]), 2))
    assert figures == {"standard": {6.43}, "openmeva": {5.45}}


@pytest.mark.parametrize("name", ["$x_$", "_x $y$"])
def test_a_name_stays_text_in_every_plot(tmp_path, name):
    folder = shutil.copytree(STORED, tmp_path / "run")
    run = clseg.Run(folder)
    log = [{"likelihood": 1.0, "validation/loss": 1.0}] * 2
    (folder / "losses.json").write_text(json.dumps({"format": 1, "systems": {name: log}}))
    row = {"system": name, "measure": "mine", "difference": 1.0, "low": 0.0, "high": 2.0, "detected": False}
    run.metrics.update(
        systems={str(alpha): {"system": name, "alpha": alpha, "mine": 1.0} for alpha in (1, 2)},
        verdict={name: ""},
        differences=[row],
        negatives={name: {"count": 2, "empty": 1}},
        measures={"mine": {"function": None, "label": "$m_$"}},
    )
    for draw in FIGURES.values():
        figure = draw(run, narrow=True)
        figure.draw_without_rendering()
        (axes,) = figure.axes
        labels = axes.get_legend().get_texts() if axes.get_legend() else axes.get_yticklabels()
        assert [label.get_text().lstrip("\u200b") for label in labels] == [name.replace("$", r"\$")]


@pytest.mark.slow
def test_every_comparison_can_be_read_on_a_phone(phone):
    for summary in phone.locator("#table-differences ~ details summary").all():
        summary.tap()
    cells = phone.locator("#table-differences ~ details td")
    assert cells.count() == 3 * len(clseg.Run(STORED).metrics["differences"])
    assert cells.evaluate_all("cells => cells.every(cell => cell.getBoundingClientRect().right <= 390)")
    assert cells.all_inner_texts()[:3] == ["Story Cloze accuracy", "-8.33\n-25.00 to 0.00", "1\n0.32"]
    assert phone.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.slow
def test_wide_tables_say_that_they_scroll_and_clip_no_digit(phone):
    wide = 0
    for box in phone.locator(".scroll").all():
        hidden_width = box.evaluate("box => box.scrollWidth - box.clientWidth")
        note = box.locator("xpath=preceding-sibling::*[1][@class='more']")
        assert note.is_visible() == (hidden_width > 0)
        wide += hidden_width > 0
        for left in [*range(0, hidden_width, 47), hidden_width]:
            box.evaluate(
                "(box, left) => new Promise(done => { box.scrollLeft = left; requestAnimationFrame(done) })", left
            )
            assert box.evaluate(CLIPPED) == []
        assert not box.locator("td:last-child.cut").count()
    assert wide >= 5


@pytest.mark.slow
@pytest.mark.parametrize("typed", ["zoë didn't", "Zoe didn’t"])
def test_the_look_up_finds_what_a_phone_types_and_matches_its_box_after_back(phone, tmp_path, typed):
    phone.locator("#lookup input").press_sequentially(typed)
    expect(phone.locator("#lookup article")).to_have_count(1)
    (tmp_path / "other.html").write_text("Another page.")
    phone.goto((tmp_path / "other.html").as_uri())
    phone.go_back()
    expect(phone.locator("#lookup input")).to_have_value(typed)
    expect(phone.locator("#lookup article")).to_have_count(1)
