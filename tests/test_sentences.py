"""Where sentences stop, in dialogue and in real stories."""

import re

import pytest

import clseg
from clseg.data.text import split_sentences
from clseg.engine.stopping import first_sentence


@pytest.mark.parametrize(
    "sentences",
    [
        ["Ivo lost his key.", '"It is gone."', '"Try the pot," said his aunt.'],
        ["Ivo lost his key.", "“It is gone.”", "“Try the pot,” said his aunt."],
        ["Ivo lost his key.", "'It is gone.'", "'Try the pot,' said his aunt."],
        ['"Is it here?" Ivo asked.', '"No!" his aunt said.', "He left."],
        ["The boys' dog ran.", "It's Tom's.", "It was born in the '90s.", "The Smiths' cat sat."],
        ["Ivo lost a key in the '90s.", "He searched for years.", "It was at his parents' house."],
        ["Ivo lost a key in the ‘90s.", "He looked.", "It was at his parents’."],
        ["Ivo got 'em all.", "He waited 'til noon.", "He kept goin' home.", "'Stop. Go away.'"],
        ["She said 'yes' to him.", "He said 'hi' back.", "'It is my parents' house. Go away.'", "He left."],
        ["The 'Nam vet ran.", "He fell.", "It was at James' house."],
        ["Ivo sighed.", "'It was in the '90s. I was young.'", "He left."],
        ['Ivo got a 12" pizza.', "He ate it.", 'He got a 16" one.', '"I am 12. Go."'],
        ["She ran.", "She ran.", "She ran."],
        [
            "He was ill.",
            "Ana came to see me.",
            "I said no.",
            "Tom got an A.",
            "Dr. J. Doe was OK.",
            "So was I.",
            "Good.",
        ],
    ],
    ids=lambda sentences: sentences[1],
)
def test_a_story_comes_back_as_its_sentences(sentences):
    (story,) = clseg.read_stories([" ".join(sentences)])
    assert [*story.context, story.ending] == sentences


def test_a_quote_that_never_closes_leaves_no_fragment():
    assert first_sentence(' He said, "Go home. It is') == ('He said, "Go home.', False)


@pytest.mark.slow
def test_real_stories_come_back_as_their_sentences(corpora):
    stories = [[*story.context, story.ending] for story in clseg.read_stories(corpora / "roc_val.csv")]
    assert sum(split_sentences(" ".join(story)) == story for story in stories) >= 0.975 * len(stories)
    punctuated = [story for story in stories if all(re.search(r"""[.!?]["']?$""", text) for text in story)]
    assert len(punctuated) > 9400
    assert sum(split_sentences(" ".join(story)) != story for story in punctuated) <= 3


@pytest.mark.slow
def test_every_real_ending_is_whole_whatever_follows_it(corpora):
    endings = [story.ending for story in clseg.read_stories(corpora / "roc_val.csv")]
    single = [text for text in endings if re.search(r"""[.!?]["']?$""", text) and not text.endswith("test. B.")]
    cut = [e for e in single for word in ("I", "He", e.split()[0]) if first_sentence(f" {e} {word}")[0] != e]
    assert len(single) > 9700 and cut == []
