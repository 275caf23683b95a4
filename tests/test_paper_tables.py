"""The tables and figures that go into a paper, and repeating a run from its manifest."""

import csv
import json
import shutil
import subprocess
from statistics import stdev

import pytest
from conftest import ROOT, SAMPLE

import clseg
from clseg.experiment.presets import load_settings
from clseg.notebook import Experiment
from clseg.report.captions import captioned
from clseg.report.page import write_report
from clseg.report.runs import cautions

AWKWARD = r"[a] *b* $3 & 50% of #1_x ~^\ {c} <d|e> Zoë"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The stored run, with an awkward ending, a SYNTHETIC significant difference, and so and cr as rs's other seeds."""
    folder = shutil.copytree(ROOT / "tests/format1/run", tmp_path_factory.mktemp("tables") / "run")
    path = folder / "endings/clseg.jsonl"
    path.write_text(
        "".join(json.dumps(json.loads(line) | {"ending": AWKWARD}) + "\n" for line in path.read_text().splitlines())
    )
    run = clseg.Run(folder)
    systems = run.metrics["systems"]
    run.manifest["settings"]["seed"] = [0, 1, 2]
    run.metrics["seeds"] = {name: dict(systems[name]) for name in ("rs", "so", "cr")}
    systems["rs"]["runs"] = ["rs", "so", "cr"]
    for row in run.metrics["differences"]:
        row["detected"] = (row["system"], row["measure"]) == ("clseg", "meteor")
    write_report(run)
    return run


def test_a_table_has_its_caption_labels_spread_and_marks_in_every_format(run):
    scores = [row["recipes"]["standard"] for row in run.metrics["seeds"].values()]
    spread = stdev(each["meteor"] for each in scores)
    cells = {row[0]: row for table in captioned(run) if table.name == "standard" for row in table.cells()}
    assert cells["Reversed sentiment (RS)"][-1] == f"{scores[0]['meteor']:.2f} ± {spread:.2f}"
    assert [(name, row.index(cell)) for name, row in cells.items() for cell in row if "*" in cell] == [("CLSEG", 7)]
    rows = {row["system"]: row for row in csv.DictReader((run.path / "tables/standard.csv").read_text().splitlines())}
    assert float(rows["rs"]["METEOR sd"]) == pytest.approx(spread) and rows["clseg"]["significant"] == "METEOR"
    for suffix in "csv", "tex", "md":
        text = (run.path / "tables" / f"standard.{suffix}").read_text()
        assert all(
            part in text
            for part in ["n = 12 stories", "Seeds: 0, 1, 2", "signature: standard", "Wilcoxon", "Pretrained"]
        )


def test_a_test_under_one_metric_recipe_marks_no_table_under_the_other(run):
    (table,) = (each for each in captioned(run) if each.name == "table1")
    assert "*" not in str(table.cells()) and "not tested" in table.caption


def test_figures_are_pdfs_without_type_3_fonts_or_a_date(run):
    files = {path.name: path.read_bytes() for path in (run.path / "figures").iterdir()}
    assert files.keys() == {"differences.pdf", "losses.pdf", "negatives.pdf"}
    assert all(
        pdf.startswith(b"%PDF") and b"/Type3" not in pdf and b"CreationDate" not in pdf for pdf in files.values()
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_and_fits_the_line(run, tmp_path):
    body = [rf"\input{{{path}}}\clearpage" for path in sorted(run.path.glob("tables/*.tex"))]
    body += [rf"\noindent\includegraphics[width=\linewidth]{{{path}}}\par" for path in run.path.glob("figures/*")]
    opening = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text("\n".join([opening, *body, r"\end{document}"]))
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and "Overfull \\hbox" not in done.stdout and len(body) > 12, done.stdout[-3000:]


def test_a_manifest_repeats_its_run_and_says_what_has_changed(quick, tmp_path):
    data = shutil.copytree(SAMPLE, tmp_path / "data")
    settings = quick | {"data_dir": data, "systems": "gcl", "max_train": 8, "measures": "length", "lr": 3e-3}
    Experiment("sample", tmp_path / "first", **settings).report()
    record = str(shutil.copy(tmp_path / "first/manifest.json", tmp_path / "record.json"))
    Experiment(record, tmp_path / "second", cache_dir=tmp_path / "empty").report()
    first, second = (clseg.Run(tmp_path / name) for name in ("first", "second"))
    assert first.manifest["identity"] == second.manifest["identity"] and first.metrics == second.metrics
    assert first.endings().equals(second.endings())
    if (ROOT / ".git").exists():
        head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
        assert first.manifest["commit"].startswith(head)
    (data / "roc_test.csv").write_text((data / "roc_test.csv").read_text().replace(" the ", " a "))
    with pytest.warns(UserWarning, match="among its data, scored was"):
        Experiment(record, tmp_path / "third", cache_dir=tmp_path / "empty").report()
    assert sum("does not repeat" in text for text in cautions(clseg.Run(tmp_path / "third"))) == 1


def test_a_released_manifest_is_a_preset_and_other_files_are_not(tmp_path):
    assert load_settings(str(ROOT / "tests/format1/run"), alpha=2).pick("model", "alpha") == {
        "model": "distilbert/distilgpt2",
        "alpha": (2,),
    }
    with pytest.raises(clseg.InputError, match="metrics.json: not the manifest"):
        load_settings(str(ROOT / "tests/format1/run/metrics.json"))
    record = json.loads((ROOT / "tests/format1/run/manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(record | {"stages": {}}))
    with pytest.raises(clseg.InputError, match="records a comparison"):
        load_settings(str(tmp_path))


@pytest.mark.parametrize(
    "name, value", [("plugin", "ideas"), ("judge_model", "small + a.py#b"), ("second_judge", "http://localhost/v1")]
)
def test_a_manifest_alone_runs_no_code_and_calls_no_service(name, value, tmp_path):
    record = json.loads((ROOT / "tests/format1/run/manifest.json").read_text())
    record["settings"][name] = value
    (tmp_path / "manifest.json").write_text(json.dumps(record))
    with pytest.raises(clseg.InputError, match=f"give it again with -p {name}"):
        load_settings(str(tmp_path))
    assert getattr(load_settings(str(tmp_path), **{name: value}), name) == value


def test_one_set_of_models_is_scored_under_each_decoding(quick, tmp_path):
    quick |= {"systems": "pt,so", "measures": "rougeL_f", "recipe": "openmeva", "max_train": 8}
    both = Experiment("sample", tmp_path / "both", **quick, other_decodings="authors:eos:9")
    assert [stage.subject for stage in both.pipeline.stages.values() if stage.kind == "model"] == [
        "base",
        "so",
        "control",
    ]
    assert 'href="decodings/authors-eos-9/report.html"' in both.report()
    main, other = clseg.Run(tmp_path / "both"), clseg.Run(tmp_path / "both/decodings/authors-eos-9")
    for name in "so", "control":
        model = clseg.load_model(main.path / "models" / name)
        for run, options in (main, {}), (other, {"decoding": "authors", "stop": "eos", "max_new_tokens": 9}):
            assert list(run.endings(name).values()) == clseg.generate(*model, run.stories, **options)
    assert main.endings("so") != other.endings("so")
    gap = other.systems.rougeL_f["so"] - other.systems.rougeL_f["control"]
    assert other.differences.set_index("system").difference["so"] == pytest.approx(gap)
    assert "the authors' decoding, to end-of-text or 9 tokens" in (other.path / "tables/table3.md").read_text()
    assert "greedy decoding, to the end of a sentence or 6 tokens" in (main.path / "tables/table3.md").read_text()
    assert not (other.path / "models").exists()


@pytest.mark.parametrize(
    "text, cause",
    [
        ("autors", "did you mean 'authors'"),
        ("beam:end", "unknown stop"),
        ("beam:eos:0", "above 0"),
        ("a:b:c:d", "RULE"),
    ],
)
def test_a_faulty_decoding_is_refused_before_any_training(quick, tmp_path, text, cause):
    with pytest.raises(clseg.InputError, match=cause):
        Experiment("sample", tmp_path / "run", **quick, other_decodings=text)
    assert not (tmp_path / "run").exists()
