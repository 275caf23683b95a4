"""What the method's switches do, and which way its measures point."""

from collections import Counter
from dataclasses import replace

import pytest

import clseg
from clseg.data.story import CAKE
from clseg.evaluation.consistency import gold_likelihood
from clseg.method.negatives import generic, shuffled_order
from clseg.method.sentiment import reversal_examples


@pytest.mark.parametrize(
    "rs_tag, rs_filter, expected",
    [
        (True, True, {"good-bad": "<negative>", "bad-good": "<positive>"}),
        (False, True, {"good-bad": "good", "bad-good": "bad"}),
        (
            True,
            False,
            {"good-good": "<positive>", "good-bad": "<negative>", "bad-good": "<positive>", "bad-bad": "<negative>"},
        ),
    ],
)
def test_the_filter_keeps_wrong_endings_of_the_opposite_sentiment(rs_tag, rs_filter, expected):
    moods = ("good", "bad")
    cloze = [clseg.Story(f"{a}-{b}", (a,), "right", {"wrong": b}) for a in moods for b in moods]
    kept = reversal_examples(cloze, lambda texts: [int(text == "good") for text in texts], rs_tag, rs_filter)
    assert {story.id: story.context[-1] for story in kept} == expected
    assert all(story.id.endswith(story.ending) for story in kept)


@pytest.mark.parametrize("so_identity, least, most", [(False, 0, 0), (True, 70, 130)])
def test_a_shuffle_is_the_true_order_only_if_allowed(so_identity, least, most):
    stories = [replace(CAKE, id=str(number)) for number in range(2400)]
    negatives = shuffled_order(stories, lambda altered: [""] * len(altered), 0, so_identity)
    assert least <= sum(negative.context == CAKE.context for negative in negatives) <= most  # one in 24


@pytest.mark.parametrize("cumulative", [False, True])
def test_generic_negatives_build_on_each_other_only_if_cumulative(cumulative):
    gold = list("abcdefghijklmno")
    for seed in range(20):
        made = generic([clseg.Story("s", ("Go.",), " ".join(gold))], seed, cumulative)
        shuffled, dropped, replaced = (negative.text.split() for negative in made)
        before_drop, before_replace = (shuffled, dropped) if cumulative else (gold, gold)
        moved = sum(a != b for a, b in zip(gold, shuffled, strict=True))
        assert Counter(shuffled) == Counter(gold) and (moved <= 4) == cumulative
        assert 12 <= len(dropped) < 15 and dropped == [word for word in before_drop if word in dropped]
        assert sum(a != b for a, b in zip(before_replace, replaced, strict=True)) <= 2


def test_order_is_100_where_the_true_order_makes_the_ending_likelier(tiny):
    true = clseg.Story("true", ("It rained.", "The dog ran."), "We went home.")
    backwards = replace(true, id="backwards", context=true.context[::-1])
    clseg.train(*tiny, [true, replace(backwards, ending="Mara baked a cake.")], epochs=60, lr=1e-2)
    assert gold_likelihood(*tiny, [true, backwards])["order"] == [100, 0]
