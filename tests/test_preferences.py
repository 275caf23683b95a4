"""Several positives, a teacher, and samples that the judge sorts."""

from dataclasses import replace

import pytest
import torch

import clseg
from clseg.data.story import CAKE, Candidate
from clseg.engine.packing import encode
from clseg.engine.scoring import score_endings
from clseg.method.extras import too_long_or_short
from clseg.method.objectives import OBJECTIVES
from clseg.method.preferences import below_threshold, best_samples, merge_positives, preference_example, read_teacher
from clseg.method.training import TokenizedExample, preference_loss


@pytest.mark.parametrize("name", OBJECTIVES)
def test_the_loss_is_the_mean_over_positives(name, tiny):
    (model, tokenizer), objective, (so, cr, rs) = tiny, OBJECTIVES[name].function, CAKE.negatives.values()
    (whole,) = encode(tokenizer, [CAKE], 256)
    reference = [-30.0, -20.0, -25.0, -40.0]
    batch = [
        TokenizedExample("cake", [whole], 2, reference),
        TokenizedExample("a", [replace(whole, endings=whole.endings[:1])], 1, [-9.0]),
    ]
    found = preference_loss(objective, 0.5)(model, batch)
    turns = [clseg.Story("a", CAKE.context, good, {"cr": cr, "rs": rs}) for good in (CAKE.ending, so)]
    scores = score_endings(model, encode(tokenizer, turns, 256), packed=False)
    wanted = objective(replace(scores, reference=torch.tensor(reference)[torch.tensor([[0, 2, 3], [1, 2, 3]])]), 0.5)
    for term in wanted:
        assert torch.allclose(found[term][0], wanted[term].mean(), atol=1e-4)
        assert (found[term][1] > 0) == (term == "likelihood")


@pytest.mark.parametrize("objective", ["unlikelihood", "anchored_dpo"])
def test_one_positive_trains_as_a_gold_ending_does(objective, tiny_models):
    other, logs = "She bought a pie.", []
    for story, positives in (replace(CAKE, ending=other), None), (CAKE, {"cake": [other]}):
        model = clseg.load_model(tiny_models / "gpt2")
        logs.append(clseg.train(*model, [story], positives=positives, objective=objective, epochs=3, lr=1e-3))
    assert logs[1] == [pytest.approx(entry, abs=1e-4) for entry in logs[0]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"positives": {"cake": "One text."}}, "a list of one or more"),
        ({"positives": {"cake": []}}, "a list of one or more"),
        ({"positives": {"pie": ["She ate."]}}, "'pie', which is not among"),
        ({"positives": {"cake": ["She ate."]}, "altered": {"cake": ["It rained."]}}, "cannot be combined"),
        ({"lora_layers": 1}, "set lora_rank"),
    ],
)
def test_train_refuses_bad_positives(options, cause, tiny):
    with pytest.raises(clseg.InputError, match=cause):
        clseg.train(*tiny, [CAKE], **options)


def test_only_the_top_layers_are_adapted(tiny_models):
    model, tokenizer = clseg.load_model(tiny_models / "gpt2")
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    clseg.train(model, tokenizer, [CAKE], lora_rank=2, lora_layers=1)
    changed = [name for name, weight in model.state_dict().items() if not torch.equal(weight, before[name])]
    assert len(changed) == 4 and all(".h.1." in name for name in changed)


def test_one_threshold_divides_the_samples():
    fits = {"Weak.": 59.9, "It was good enough.": 60, "This was the very best one.": 90, "It was all wrong here.": 5}
    judged = [Candidate("cake", text, reward=fit) for text, fit in fits.items()]
    best = merge_positives([CAKE], [best_samples(judged, 60)])
    assert best == {"cake": ["This was the very best one."]}
    assert merge_positives([CAKE], [best_samples(judged, 95)]) == {"cake": [CAKE.ending]}
    assert merge_positives([CAKE], [{"cake": [CAKE.ending]}, {"cake": [CAKE.ending, "So."]}])["cake"][1:] == ["So."]
    assert [each.text for each in below_threshold(judged, 60)] == ["It was all wrong here.", "Weak."]
    assert [each.text for each in too_long_or_short(below_threshold(judged, 60), best, 1)] == ["It was all wrong here."]


def test_a_positive_is_never_pushed_down():
    example = preference_example(CAKE, CAKE.negatives.values(), {"cake": ["she baked a second cake"]})
    assert example.rejected == (CAKE.negatives["so"], CAKE.negatives["rs"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [("id,ending\na,Fine.\nb,...\n", r"t.csv.*3.*is empty"), ("id,words\na,Fine.\n", r"t.csv.*ending")],
)
def test_a_faulty_teacher_is_named(text, cause, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(clseg.InputError, match=cause):
        read_teacher([replace(CAKE, id=id) for id in "ab"], tmp_path / "t.csv")


def test_a_teachers_ids_may_have_been_through_a_spreadsheet(tmp_path):
    (tmp_path / "t.csv").write_text("id,ending\n1.0,Fine.\n1.0,Good.\n2.0,For another story.\n")
    assert read_teacher([replace(CAKE, id="1")], tmp_path / "t.csv") == {"1": ["Fine.", "Good."]}
