"""What the ranks have told one monitor about a step."""

from collections.abc import Iterable, Iterator

import numpy as np

RankReport = dict[str, float]


class Reports:
    """A table with one row for each rank, or with none after a step in which the reports did not travel.

    Read it by ``column``. A row is a dict that is built on request, which is too slow to do for thousands of ranks.
    """

    def __init__(self, keys: Iterable[str], table: np.ndarray) -> None:
        self.keys, self._table = list(keys), table

    def column(self, key: str) -> np.ndarray:
        return self._table[:, self.keys.index(key)]

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, rank: int) -> RankReport:
        return dict(zip(self.keys, self._table[rank].tolist(), strict=True))

    def __iter__(self) -> Iterator[RankReport]:
        return (self[rank] for rank in range(len(self)))
