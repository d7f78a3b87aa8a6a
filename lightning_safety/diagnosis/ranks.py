"""Ranks as all our messages name them, and as ``diagnose`` reads them back."""

from collections.abc import Iterable
from itertools import groupby

_SPAN = r"\d{1,7}(?:-\d{1,5})?"  # bounded, since a range in a log is spelled out
RANKS_PATTERN = rf"{_SPAN}(?:, {_SPAN}){{0,63}}"


def name_ranks(ranks: Iterable[int]) -> str:
    """``rank 1``, or ``ranks 0-5, 7``."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' * (sum(map(len, runs)) > 1)} {', '.join(spans)}"


def read_ranks(text: bytes) -> tuple[int, ...]:
    """The ranks in a match of ``RANKS_PATTERN``."""
    spans = (span.split(b"-") for span in text.split(b","))
    return tuple(rank for ends in spans for rank in range(int(ends[0]), int(ends[-1]) + 1))
