"""Tables of the blind labels in readings/, for the manual's pages."""

from collections.abc import Mapping

import pandas as pd

from clseg.evaluation.significance import paired


def shares(read: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """For good and for wrong: 100 or 0 for each story and system, or nothing where a system did not end it."""
    labels = read.pivot(index="id", columns="system", values="label")
    return {name: 100.0 * (labels == label).where(labels.notna()) for name, label in {"good": 2, "wrong": 0}.items()}


def change(share: pd.DataFrame, system: str, other: str, digits: int = 1) -> str:
    """One system less another on the stories that both ended, with its 95% interval."""
    both = share[[system, other]].dropna().astype(float)
    gap = paired(system, "", both[system].to_numpy(), both[other].to_numpy())
    return f"{gap.difference:+.{digits}f} ({gap.low:+.{digits}f} to {gap.high:+.{digits}f})"


def table_of(read: pd.DataFrame, titles: Mapping[str, str], control: str = "") -> pd.DataFrame:
    """These systems' percentages of good and of wrong endings, any change from a `control`, and their lengths."""
    table = pd.DataFrame(index=list(titles))
    for name, share in shares(read).items():
        table[f"{name}, %"] = share.astype(float).mean()
        if control:
            table[f"more {name}"] = [change(share, system, control) if system != control else "" for system in titles]
    table["words"] = read.groupby("system").words.mean()
    return table.rename(titles).rename_axis("system")
