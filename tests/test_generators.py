"""The two interfaces, `Reward` and `Generator`, and best-of-N on top of them."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import clseg
from clseg.data.story import CAKE
from clseg.engine.decoding import RULES, write_endings
from clseg.method.generators import ModelGenerator, best_first, best_of_n, copies, rewarded, sample
from clseg.reward.rewards import REWARDS, diagnose_with, load_reward, named
from clseg.settings import Decoding


def length(stories, endings):
    return [len(ending) for ending in endings]


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_a_function_is_a_judge(kind):
    fits = clseg.judge([CAKE, CAKE], ["Oh.", "Oh no."], model=lambda *asked: kind(length(*asked)))
    assert fits == [3, 6] and {type(fit) for fit in fits} == {float}


@pytest.mark.parametrize(
    "returned, message",
    [
        ([1], "gave 1 scores for 2 endings"),
        ([1, math.nan], "gave nan for an ending of story cake"),
        ([math.inf, 1], "gave inf"),
        ([1, None], "a number for each"),
        (0.5, "a number for each"),
    ],
)
def test_a_rewards_results_are_checked(returned, message):
    with pytest.raises(clseg.InputError, match=message):
        clseg.judge([CAKE, CAKE], ["One.", "Two."], model=lambda stories, endings: returned)


def test_a_new_reward_is_one_function_and_one_row(tiny, tiny_judge, monkeypatch):
    monkeypatch.setitem(REWARDS, "length", length)
    assert diagnose_with(load_reward("length"), [CAKE], ["Oh."])[0].scores() == {"fit": 3}
    assert list(diagnose_with(load_reward(tiny_judge), [CAKE], ["Oh."])[0].scores()) == ["fit", "good", "wrong"]
    assert len({named(name).identity for name in ("length", "small", "large", tiny_judge)}) == 4
    by_name, given = (clseg.generate(*tiny, [CAKE], best_of=4, reward=r, max_new_tokens=6) for r in ("length", length))
    assert by_name == given


@pytest.mark.parametrize("rule", RULES)
def test_the_first_ending_follows_the_rule_and_the_others_are_sampled(rule, tiny, stories):
    some = stories[:3]
    config = Decoding(decoding=rule, max_new_tokens=6)
    alone = write_endings(*tiny, some, config, RULES[rule])
    samples = write_endings(*tiny, copies(some, 3), config, RULES["nucleus"])
    assert ModelGenerator(*tiny)(some, 1, config) == [[text] for text in alone]
    written = ModelGenerator(*tiny)(some, 3, config)
    assert [texts[0] for texts in written] == (samples[::3] if rule == "nucleus" else alone)
    assert [texts[1:] for texts in written] == [samples[start + 1 : start + 3] for start in (0, 3, 6)]


def echo(stories, count, config):
    return [[story.prompt, *("Then " * n + "rain." for n in range(1, count))] for story in stories]


def test_any_function_is_a_generator():
    stories = [clseg.Story("long", ("It snowed all day.",)), clseg.Story("short", ("Hi.",))]
    candidates = rewarded(sample(echo, stories, 2, Decoding()), stories[::-1], partial(diagnose_with, length))
    assert [(each.id, each.reward) for each in candidates] == [("long", 18), ("long", 10), ("short", 3), ("short", 10)]
    found = best_of_n(echo, stories, 2, length, Decoding(decode_batch=2))
    assert [best_first(own)[0].text for own in found] == ["It snowed all day.", "Then rain."]


def test_best_of_takes_the_highest_reward_and_greedy_wins_a_tie(tiny, stories):
    options = {"stories": stories[:5], "max_new_tokens": 6}
    greedy = [" ".join(text.split()) for text in clseg.generate(*tiny, **options)]
    tied = clseg.generate(*tiny, **options, best_of=4, reward=lambda stories, endings: [len(s.prompt) for s in stories])
    longest = clseg.generate(*tiny, **options, best_of=4, reward=length)
    assert tied == greedy != longest
    assert all(len(best) >= len(first) for best, first in zip(longest, greedy, strict=True))
    with pytest.raises(clseg.InputError, match="gave 0 to all 20 candidates"):
        clseg.generate(*tiny, **options, best_of=4, reward=lambda stories, endings: [0] * len(endings))
    assert clseg.generate(*tiny, [], best_of=4, reward=length) == []


def test_candidates_depend_on_the_seed_and_not_on_the_id_or_the_company(tiny, stories):
    def texts(stories, seed=0):
        found = best_of_n(ModelGenerator(*tiny), stories, 4, length, Decoding(max_new_tokens=6, seed=seed))
        return [each.text for each in found[0]]

    assert texts([CAKE]) == texts([replace(CAKE, id="other"), *stories[:3]]) != texts([CAKE], seed=1)
