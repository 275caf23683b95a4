"""What each chapter of part 1 hands on to the next."""

from pathlib import Path

import papermill

HERE = Path(__file__).parent
RESULTS = HERE.parents[1] / "runs" / "book"


def keep(name, model, tokenizer):
    """Save a model for later chapters."""
    model.save_pretrained(RESULTS / name)
    tokenizer.save_pretrained(RESULTS / name)


def from_chapter(number, name):
    """The path of something that an earlier chapter made. If that chapter has not been run, it is run now."""
    path = RESULTS / name
    if not (path.is_file() or (path / "tokenizer.json").exists()):
        papermill.execute_notebook(next(HERE.glob(f"0{number}_*.ipynb")), None, cwd=HERE, progress_bar=False)
    return path
