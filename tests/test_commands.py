"""The command line and papermill, as a user calls them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import papermill
import pytest
import transformers
from conftest import CLSEG, ROOT, SAMPLE, flags, tiny_settings

import clseg
from clseg.cli import COMMANDS, STUDY_COMMANDS, app, help_text, main
from clseg.experiment.presets import load_settings
from clseg.report.runs import read_rows
from clseg.settings import SETTINGS

NOTEBOOK = ROOT / "nbs" / "experiments" / "experiment.ipynb"
SYSTEMS = {"pt", "ft", "gcl", "clseg", "so", "cr", "rs", "control", "copy_first", "copy_last"}


@pytest.fixture(scope="module")
def whole(tiny_models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    settings = tiny_settings(tiny_models, folder / "cache") | {"lr": "5e-5", "bf16": "false"}
    done = subprocess.run([CLSEG, "run", *flags(settings), "--out", folder / "run"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return clseg.Run(folder / "run"), settings, done


def printed(capsys, *arguments):
    assert main([str(argument) for argument in arguments]) == 0
    return capsys.readouterr().out


@pytest.mark.slow
def test_a_whole_run_leaves_the_documented_folder(whole):
    run, _, done = whole
    assert "too small to rank systems" in done.stdout and "6 of 6 steps" in done.stderr and "steps" not in done.stdout
    assert (
        re.search(r"== train so \(stage 12 of 90, about [\d.]+ \w+ left\)\n", done.stderr) and "\r" not in done.stderr
    )
    assert run.metrics["format"] == 1 and set(run.metrics["systems"]) == SYSTEMS
    assert {path.stem for path in (run.path / "endings").iterdir()} == SYSTEMS
    assert all(len(run.endings(name)) == 12 and all(run.endings(name).values()) for name in SYSTEMS)
    assert run.metrics["data"]["TimeTravel pairs"]["removed as held out"] == 1
    for name in SYSTEMS - {"pt", "copy_first", "copy_last"}:
        assert transformers.AutoModelForCausalLM.from_pretrained(run.path / "models" / name, use_safetensors=True)
    original = {story.id: list(story.context) for story in clseg.read_stories(SAMPLE / "roc_train.csv")}
    for row in read_rows(run.path / "negatives.jsonl"):
        true, altered = original[row["id"]], row["context"]
        assert row["kind"] != "so" or (altered != true and sorted(altered) == sorted(true))
        assert row["kind"] != "cr" or altered[:3] == true[:3]
        assert row["kind"] != "rs" or altered == [*true, ("<negative>", "<positive>")[row["tag"]]]
    assert len(clseg.read_stories(run.path / "preferences" / "gcl.jsonl")) == run.metrics["negatives"]["gcl"]["used"]
    assert {"settings", "versions", "revisions", "hardware", "stages"} <= set(run.manifest)
    assert all(stage["seconds"] >= 0 and stage["facts"] for stage in run.manifest["stages"].values())
    report = (run.path / "report.ipynb").read_text()
    assert "copy_first" in report and "(published)" not in report and "it/s" not in report


@pytest.mark.slow
def test_a_finished_run_is_repeated_from_the_cache(whole, capfd):
    run, settings, _ = whole
    assert clseg.run("sample", run.path, **settings).metrics == run.metrics
    assert "== train" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_missing_file_is_reported_before_anything_slow_is_imported():
    program = "import sys, clseg.cli; print(clseg.cli.main(['run', '-p', 'stories', 'no.csv']), *sys.modules)"
    status, *loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert status == "2" and not {"torch", "papermill", "nltk", "pandas"} & set(loaded)


@pytest.mark.slow
def test_papermill_itself_gives_the_same_run_from_the_cache(whole, tmp_path, capsys):
    run, settings, _ = whole
    assert "would run" not in printed(capsys, "run", *flags(settings), "--dry-run")
    assert "would run  train clseg" in printed(capsys, "run", *flags(settings), "-p", "alpha", "2", "--dry-run")
    yaml = "lr: 5e-5\nbf16: false\nsystems: ft,clseg"
    given = flags({name: value for name, value in settings.items() if name not in yaml} | {"out": tmp_path / "run"})
    command = [sys.executable, "-m", "papermill", NOTEBOOK, tmp_path / "report.ipynb", *given, "-y", yaml]
    subprocess.run(command, check=True, capture_output=True)
    again = clseg.Run(tmp_path / "run")
    assert [again.manifest["settings"][name] for name in ("lr", "bf16", "systems")] == [5e-5, False, ["ft", "clseg"]]
    assert again.endings("clseg") == run.endings("clseg") and "== train" not in (tmp_path / "report.ipynb").read_text()


def test_the_notebook_lists_every_setting_and_refuses_others():
    assert list(papermill.inspect_notebook(NOTEBOOK)) == ["preset", "out", *SETTINGS], "./run export"
    first, parameters, third = [cell.source for cell in nbformat.read(NOTEBOOK, 4).cells if cell.cell_type == "code"][
        :3
    ]
    with pytest.raises(clseg.InputError, match="did you mean 'alpha'"):
        exec("\n".join([first, parameters, "aplha = 0.5", third]), {})


@pytest.mark.parametrize(
    "given", [("5e-5", "false", "ft,clseg"), (5e-5, False, ["ft", "clseg"]), (" 5E-5", "False", "[ft, clseg]")]
)
def test_values_are_parsed_by_their_type(given):
    settings = load_settings("sample", **dict(zip(["lr", "bf16", "systems"], given, strict=True)))
    assert (settings.lr, settings.bf16, settings.systems) == (5e-5, False, ("ft", "clseg"))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("run smal", "unknown preset 'smal'; did you mean 'small'"),
        ("run -p aplha 0.5", "did you mean 'alpha'"),
        ("run -p lr fast", "lr must be a number"),
        ("run -p epochs 0", "epochs must be above 0"),
        ("run -p alpha nan", "alpha must be a number"),
        ("run -p systems clsge", "did you mean 'clseg'"),
        ("run -p negative_decoding gredy", "did you mean 'greedy'"),
        ("run -p systems own", "column of negatives"),
        ("run -p case_ids nope", "not among the scored stories"),
        ("run -p model ./no/such/model", "unknown model './no/such/model'"),
        ("run -p nli_model {model}", "no class called contradiction"),
        ("run -p sentiment_model {model}", "no two-class classifier"),
        ("run -p model {nli_model}", "not a causal language model"),
        ("run -p stories missing.csv", "missing.csv: no such file"),
        ("run -p data_dir nowhere -p download false", "roc_train.csv: no such file"),
        ("stories missing.csv", "missing.csv: no such file"),
        ("generate ./no/such/model data/sample/roc_val.csv", "./no/such/model"),
        ("cloze {model} data/sample/roc_val.csv", "roc_val.csv, line 2"),
        ("frobnicate", 'Unknown command "frobnicate"'),
        ("study", "a command is required"),
        ("run -p alpha", "see clseg run --help"),
        ("run --dry", "Did you mean --dry-run"),
        ("score a.txt", "STORIES"),
        ("cache clear", '"list", "prune"'),
        ("judge-check . --most UNION 1.5", "Invalid value for --most"),
        ("generate a b --judge small --verifier c", "cannot go with"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(arguments, message, quick, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    command, *rest = arguments.format(**quick).split()
    assert main([command, *(["--dry-run", *flags(quick)] if command == "run" else []), *rest]) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and message in err


@pytest.mark.slow
def test_an_error_inside_the_kernel_is_one_line_too(quick, tmp_path):
    (tmp_path / "empty.csv").write_text("context,ending\n")
    command = [CLSEG, "run", *flags(quick), "-p", "stories", "empty.csv"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (2, "clseg: error: empty.csv: the file has no rows\n")
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_generate_score_and_cloze_agree_with_the_run(whole, tmp_path, capsys):
    run, model = whole[0], whole[0].path / "models" / "clseg"
    lines = printed(capsys, "generate", model, SAMPLE / "roc_test.csv", "-p", "max_new_tokens", "6").splitlines()
    assert {row["id"]: row["ending"] for row in map(json.loads, lines)} == run.endings("clseg")
    (tmp_path / "endings.jsonl").write_text("\n".join(lines[::-1]))
    scores = json.loads(printed(capsys, "score", tmp_path / "endings.jsonl", SAMPLE / "roc_test.csv"))
    assert scores.pop("empty") == 0
    assert scores == pytest.approx(run.metrics["systems"]["clseg"]["recipes"]["standard"])
    cloze = json.loads(printed(capsys, "cloze", model, SAMPLE / "sct_1.0_test.csv"))
    assert cloze["accuracy"] == pytest.approx(run.metrics["systems"]["clseg"]["cloze"])


@pytest.mark.parametrize("command", [*COMMANDS, *(f"study {name}" for name in STUDY_COMMANDS)])
def test_every_command_has_help(command, capsys):
    assert f"Usage: clseg {command}" in printed(capsys, *command.split(), "--help")
    assert command.split()[0] in help_text()


@pytest.mark.parametrize(
    "line, expected",
    [
        ("run -p a -1 small -p b [x,y]", {"preset": "small", "changes": (("a", "-1"), ("b", "[x,y]"))}),
        ("judge-train o --layers 1 2 --scale -1 1", {"out": Path("o"), "layers": [1, 2], "scale": (-1, 1)}),
        ("judge-train o --study k a b", {"out": Path("o"), "study": [Path("k"), Path("a"), Path("b")]}),
        ("judge-check d --most a 1 --most b 2", {"data_dir": Path("d"), "most": (("a", 1), ("b", 2))}),
        ("compare s --baseline a a b=c", {"stories": "s", "sources": ["a", "b=c"], "baseline": "a"}),
        ("end --seed 1 - --seed=2", {"text": "-", "seed": 2}),
    ],
)
def test_options_with_several_values(line, expected):
    assert app.parse_args(line.split())[1].arguments == expected


@pytest.mark.parametrize(
    "options, expected",
    [("", ("", None)), ("--random-weights --only train dpo", ("medium", ["train", "dpo"]))]
    + [("--random-weights toy", ("toy", None)), ("--whole-run", 78_530), ("--whole-run 5", 5)],
)
def test_options_whose_value_may_be_left_out(options, expected, monkeypatch, capsys):
    monkeypatch.setattr("clseg.bench.contests.bench", lambda *given: given[4:6])
    monkeypatch.setattr("clseg.bench.whole.whole_run", lambda stories, count: count)
    assert json.loads(printed(capsys, "bench", *options.split(), "--json")) == json.loads(json.dumps(expected))


def test_blank_endings_are_scored_and_strange_ids_are_not(tmp_path, capsys):
    gold = clseg.read_stories(SAMPLE / "roc_val.csv")
    (tmp_path / "a.txt").write_text(f"\n{gold[1].ending}\n\n\n")
    assert json.loads(printed(capsys, "score", tmp_path / "a.txt", SAMPLE / "roc_val.csv"))["rouge1_f"] == 25
    (tmp_path / "a.csv").write_text("id,ending\n" + "sample-49,Hi.\n" * 4)
    assert main(["score", str(tmp_path / "a.csv"), str(SAMPLE / "roc_val.csv")]) == 2
    assert "line 3: the id 'sample-49' is repeated" in capsys.readouterr().err


@pytest.mark.slow
def test_study_and_cache_commands(whole, tmp_path, capsys):
    key = printed(capsys, "study", "make", whole[0].path, "--out", tmp_path / "study", "--raters", "1").strip()
    assert main(["study", "score", key, str(tmp_path / "study/raters/rater1.csv")]) == 2
    assert "line 2: fluency is missing" in capsys.readouterr().err
    assert "train clseg" in printed(capsys, "cache", "--cache-dir", whole[1]["cache_dir"])
    assert printed(capsys, "cache", "prune", "--cache-dir", whole[1]["cache_dir"]) == ""


@pytest.mark.slow
def test_the_benchmark_runs_every_part(tiny_models, capsys):
    options = ["--model", tiny_models / "gpt2", "--batch", "1", "--repeats", "2", "--json"]
    rows = json.loads(printed(capsys, "bench", *options))["rows"]
    assert len(rows) == 11 and all(row["ratio"] > 0 for row in rows)
    assert {"the authors' way", "plain transformers", "TRL's DPOTrainer"} <= {
        row["rival"].split(",")[0] for row in rows
    }


@pytest.mark.slow
def test_the_whole_run_benchmark_tells_the_models_from_the_rest(capsys):
    result = json.loads(printed(capsys, "bench", "--whole-run", 100))
    assert min(result["seconds"].values()) > 0 and "report.page" in result["of the rest"]


@pytest.mark.slow
def test_import_and_help_do_not_load_torch():
    program = "import sys, clseg.cli; clseg.cli.main(['--help']); clseg.cli.main(['end', '--help'])"
    loaded = subprocess.check_output([sys.executable, "-c", program + "; print(*sys.modules)"], text=True).split()
    assert "clseg" in loaded and not {"torch", "transformers"} & set(loaded)
