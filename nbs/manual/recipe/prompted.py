"""The ready writer with its few-shot prompt and no adapter: python prompted.py STORIES > ENDINGS."""

import json
import sys
from pathlib import Path

import clseg
from clseg.engine.quantised import QuantisedModel
from clseg.engine.quantising import converted
from clseg.method.generators import QuantisedGenerator
from clseg.method.writer import writer_card, writer_examples
from clseg.settings import Decoding, Settings

stories = clseg.read_stories(sys.argv[1])
card = writer_card()
model = QuantisedModel(converted(card.model, card.revision, Path(Settings.cache_dir).expanduser()))
written = QuantisedGenerator(model, progress=True, examples=writer_examples())(stories, 1, Decoding())
for story, (ending,) in zip(stories, written, strict=True):
    print(json.dumps({"id": story.id, "ending": ending}))
